import importlib.util
import os

import pytest

from tests.support import simulator

# Read when torch loads. OpenMP's default spin count starves the tests' child processes.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import torch

# No network access except loopback and model downloads.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    USE_HUB_KERNELS="0",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
)
# httpcore2 2.19 raises OverflowError on a connect timeout past 2^31 ms.
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 2**31 // 1000))
# Otherwise every process that an engine starts compiles its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

HAS_GPU = torch.cuda.device_count() > 0
# For the tests that use a GPU if there is one.
DEVICE, DEVICE_MARKS = ("cuda", [pytest.mark.gpu]) if HAS_GPU else ("cpu", [])
# Importing vLLM's CPU worker replaces `torch.Stream` and more for the whole process.
collect_ignore = ["plugin/cpu", "compat/test_vllm_cpu.py"] if HAS_GPU else []
collect_ignore_glob = ["*/test_cpu*.py"] if HAS_GPU else []
if not HAS_GPU and not importlib.util.find_spec("torch_npu"):
    from tests.ops import interpreter

    interpreter.enable()


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="a skipped test fails")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda":
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("real_gpu") and simulator.IS_SIMULATED:
        pytest.skip("too large for the simulator")
    if (marker := item.get_closest_marker("num_gpus")) and torch.cuda.device_count() < marker.args[
        0
    ]:
        pytest.skip(f"needs {marker.args[0]} GPUs")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome, report.longrepr = "failed", f"--fail-on-skip: {report.longrepr}"
    elif report.passed and report.when == "call" and simulator.ERROR_PREFIX in report.capstderr:
        report.outcome, report.longrepr = "failed", "the simulator could not run a kernel"
    return report


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def ranks():
    from tests.support.ranks import RankPool

    pool = RankPool(4)
    yield pool
    pool.close()
