"""Detection on machines that have some, all or none of Ascend's packages."""

import os
import subprocess
import sys

import pytest

from tests.ascend.machine import HAS_PACKAGES, needs_packages

DETECT = "from vllm_weft.plugin.detection import detect; print(*detect(), sep='\\n')"


def python(code, **env):
    env = os.environ | {"VLLM_LOGGING_LEVEL": "CRITICAL"} | env
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True, timeout=200)
    return output.splitlines()


@pytest.fixture
def with_torch_npu(tmp_path):
    """A search path with a torch-npu that ends whichever process imports it."""
    (tmp_path / "torch_npu.py").write_text("import os; os._exit(3)")
    return os.pathsep.join([str(tmp_path), *sys.path])


def test_a_torch_npu_without_cann_is_explained_before_torch_fails_on_it(with_torch_npu):
    env = {
        "PYTHONPATH": with_torch_npu,
        "LD_LIBRARY_PATH": "",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
    }
    platform, reason, fix = python(
        f"{DETECT}; import sys; assert 'torch' not in sys.modules", **env
    )

    assert platform == "None"
    assert "CANN does not load" in reason
    assert "set_env.sh" in fix


@pytest.mark.skipif(HAS_PACKAGES, reason="this is an Ascend machine")
def test_on_other_machines_detection_never_imports_torch_npu(with_torch_npu):
    lines = python(DETECT, PYTHONPATH=with_torch_npu, TORCH_DEVICE_BACKEND_AUTOLOAD="0")

    assert lines[-3] in ("cpu", "cpu build", "cuda")


@needs_packages
def test_vllm_ascend_stays_the_platform_and_keeps_its_layers():
    from vllm import plugins
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.platforms import current_platform
    from vllm_ascend.platform import NPUPlatform

    from vllm_weft import plugin
    from vllm_weft.plugin.common import WeftPlatform

    plugins.load_general_plugins()

    assert (plugin.detect().platform, plugin.platform()) == ("ascend", None)
    assert isinstance(current_platform, NPUPlatform)
    assert isinstance(current_platform, WeftPlatform)
    assert not [layer for layer in op_registry_oot.values() if "weft" in layer.__module__]
