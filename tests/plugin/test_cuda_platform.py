"""The CUDA platform's hooks. Without a GPU, only vLLM's native extension is replaced."""

import contextlib
import importlib
import sys
from types import ModuleType
from unittest import mock

import pytest
from vllm.config import set_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.conftest import HAS_GPU
from tests.support.config import create_cuda_config
from tests.support.models import save_tiny_model
from vllm_weft import settings
from vllm_weft.layers.attention.cuda import WeftFlashAttention
from vllm_weft.layers.moe.cuda import WeftMoERunner

FLASH_ATTN, TRITON_ATTN = AttentionBackendEnum.FLASH_ATTN, AttentionBackendEnum.TRITON_ATTN


@pytest.fixture(scope="module")
def cuda_platform():
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:
            patch.setitem(sys.modules, "vllm._C_stable_libtorch", ModuleType("native"))
        module = importlib.import_module("vllm_weft.plugin.cuda.platform")
    if not HAS_GPU:
        del sys.modules["vllm.platforms.cuda"]
    return module


def test_attention_backend_is_replaced_only_where_the_kernel_runs(
    cuda_platform, tmp_path, monkeypatch
):
    config = create_cuda_config(save_tiny_model("qwen3", tmp_path), monkeypatch)

    def select_backend(vllm_backend, config):
        with (
            mock.patch.object(cuda_platform.CudaPlatform, "get_attn_backend_cls") as select,
            set_current_vllm_config(config) if config else contextlib.nullcontext(),
        ):
            select.return_value = vllm_backend.value
            return cuda_platform.WeftCudaPlatform.get_attn_backend_cls(None, None)

    backend = resolve_obj_by_qualname(select_backend(FLASH_ATTN, config))
    assert backend.get_impl_cls() is WeftFlashAttention
    assert select_backend(TRITON_ATTN, config) == TRITON_ATTN.value
    assert select_backend(FLASH_ATTN, None) == FLASH_ATTN.value
    monkeypatch.setenv(settings.PASSES.name, "-decode_attention")
    assert select_backend(FLASH_ATTN, config) != FLASH_ATTN.value
    monkeypatch.setenv(settings.PASSES.name, "-decode_attention,-attention_prologue")
    assert select_backend(FLASH_ATTN, config) == FLASH_ATTN.value


def test_layers_are_registered_unless_another_plugin_was_first(cuda_platform):
    with mock.patch.dict(op_registry_oot, clear=True):
        cuda_platform.WeftCudaPlatform.register_layers()
        assert op_registry_oot == {"MoERunner": WeftMoERunner}

        op_registry_oot["MoERunner"] = object
        cuda_platform.WeftCudaPlatform.register_layers()
        assert op_registry_oot["MoERunner"] is object
