"""The conditions that several kernels share."""

from typing import TYPE_CHECKING

from vllm_weft.ops.checks import FP8_CAPABILITY, NO_FP8_REASON
from vllm_weft.ops.registry import Op
from vllm_weft.selection.compiler import get_max_captured_tokens

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The end of the small-batch range. Kernels share it, since each compile range costs a compile.
MAX_DECODE_TOKENS = 8


def get_fp8_reason() -> str | None:
    from vllm.platforms import current_platform as platform

    lacks_fp8 = platform.is_cuda() and not platform.has_device_capability(FP8_CAPABILITY)
    return NO_FP8_REASON if lacks_fp8 else None


def get_batch_invariance_reason() -> str | None:
    from vllm import envs

    return "batch-invariant mode needs vLLM's own kernels" if envs.VLLM_BATCH_INVARIANT else None


def get_reference_reason(op: Op, device_type: str) -> str | None:
    return (
        f"{op.name} runs on its reference" if op.get_backend(device_type) == "reference" else None
    )


def get_gpu_kernel_reason(
    config: "VllmConfig", forced: bool, op: Op, needs_cuda_graphs: bool = False
) -> str | None:
    """Why a kernel that was written for GPUs is no candidate, or None."""
    if reason := get_batch_invariance_reason():
        return reason
    if not forced and config.device_config.device_type != "cuda":
        return "it is for NVIDIA GPUs"
    if config.lora_config:
        return "LoRA needs vLLM's own kernels"
    if forced:
        return None
    if reason := get_reference_reason(op, "cuda"):
        return reason
    max_batch_size = min(MAX_DECODE_TOKENS, config.scheduler_config.max_num_seqs)
    if needs_cuda_graphs and get_max_captured_tokens(config) < max_batch_size:
        return "it is faster only where small batches replay from CUDA graphs"
    return None
