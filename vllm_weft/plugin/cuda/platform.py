"""vLLM's CUDA platform, extended."""

from typing import Any

from vllm.platforms.cuda import CudaPlatform

from vllm_weft.plugin.common import WeftPlatform


class WeftCudaPlatform(WeftPlatform, CudaPlatform):
    @classmethod
    def register_layers(cls) -> None:
        from vllm_weft.layers.moe import cuda as moe

        super().register_layers()
        moe.register_layers()

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        from vllm_weft.selection.features.int8_collectives import needs_int8_communicator

        if not needs_int8_communicator():
            return str(super().get_device_communicator_cls())
        return "vllm_weft.plugin.cuda.communicator.WeftCudaInt8Communicator"

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        from vllm.config import get_current_vllm_config_or_none
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        from vllm_weft.selection.features import get_or_resolve_plan

        backend: str = super().get_attn_backend_cls(*args, **kwargs)
        config = get_current_vllm_config_or_none()
        if backend != AttentionBackendEnum.FLASH_ATTN.value or config is None:
            return backend
        plan = get_or_resolve_plan(config)
        if not (plan.is_enabled("decode_attention") or plan.is_enabled("attention_prologue")):
            return backend
        return "vllm_weft.layers.attention.cuda.WeftFlashAttentionBackend"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        from vllm_weft.ops.backends.triton import pdl

        parallel = vllm_config.parallel_config
        pdl.has_collectives = parallel.world_size_across_dp > 1 or parallel.enable_elastic_ep
        super().update_block_size_for_backend(vllm_config)
