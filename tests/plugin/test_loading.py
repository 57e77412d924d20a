import importlib
import subprocess
import sys

import torch

from vllm_weft import plugin
from vllm_weft.ops import collectives


def get_imported_modules(statement: str) -> set[str]:
    code = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_entry_points_and_cli_import_no_backend():
    assert not get_imported_modules("import vllm_weft.plugin, vllm_weft.cli") & {
        "torch",
        "triton",
        "vllm",
    }


def test_disabled_plugin_registers_nothing_and_passes_vllms_variable_check(monkeypatch):
    monkeypatch.setenv("VLLM_WEFT_DISABLE", "1")
    monkeypatch.setenv("VLLM_WEFT_PASSES", "invalid")

    modules = get_imported_modules(
        "from vllm import envs, platforms, plugins; plugins.load_general_plugins(); "
        "platforms.current_platform.validate_environ(True); "
        "assert 'VLLM_WEFT_FINGERPRINT' not in envs.environment_variables"
    )

    assert "vllm_weft.plugin" in modules
    assert not modules & {"vllm_weft.ops", "vllm_weft.layers", "vllm_weft.plugin.cpu"}


def test_registration_is_idempotent_and_shares_the_namespace():
    other_library = torch.library.Library("weft", "FRAGMENT")
    other_library.define("other_library(Tensor x) -> Tensor")

    for _ in range(2):
        plugin.register.__wrapped__()
        importlib.reload(collectives)

    assert torch.ops.weft.maybe_chunk_residual(torch.ones(2), torch.ones(2)).tolist() == [1, 1]
