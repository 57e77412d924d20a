import importlib.util
import os

import pytest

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
if not HAS_GPU and not importlib.util.find_spec("torch_npu"):
    from tests.ops import interpreter

    interpreter.enable()


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: run by CI; select them with -m 'not matrix'")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
