"""vLLM's CUDA platform, extended."""

from typing import Any

from vllm.platforms.cuda import CudaPlatform

from vllm_weft.plugin.common import WeftPlatform
from vllm_weft.selection.compiler import IS_CAPTURED_SIZE, get_max_captured_tokens


class WeftCudaPlatform(WeftPlatform, CudaPlatform):
    @classmethod
    def register_layers(cls) -> None:
        from vllm_weft.layers.moe import cuda as moe

        super().register_layers()
        moe.register_layers()

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        from vllm.config import get_current_vllm_config_or_none
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        from vllm_weft.selection.plan import select_kernels

        backend: str = super().get_attn_backend_cls(*args, **kwargs)
        config = get_current_vllm_config_or_none()
        if backend != AttentionBackendEnum.FLASH_ATTN.value or config is None:
            return backend
        plan = select_kernels(config)
        if isinstance(plan.decode_attention, str) and isinstance(plan.attention_prologue, str):
            return backend
        return "vllm_weft.layers.attention.cuda.WeftFlashAttentionBackend"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        from vllm_weft.ops.backends.triton import pdl

        super().update_block_size_for_backend(vllm_config)
        parallel = vllm_config.parallel_config
        pdl.has_collectives = parallel.world_size_across_dp > 1 or parallel.enable_elastic_ep

    @classmethod
    def set_additional_forward_context(
        cls, *, vllm_config: Any, num_tokens: int | None, **_: Any
    ) -> dict[str, Any]:
        is_captured = num_tokens is not None and num_tokens <= get_max_captured_tokens(vllm_config)
        return {IS_CAPTURED_SIZE: is_captured}
