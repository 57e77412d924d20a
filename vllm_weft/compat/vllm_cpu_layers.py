"""Private names that the CPU platform's layers need of vLLM's."""

from typing import Any

from vllm.utils.torch_utils import _encode_layer_name as encode_layer_name

__all__ = ["disable_weight_packing", "encode_layer_name"]


def disable_weight_packing(linear: Any) -> None:
    """With bf16 instructions, vLLM would pack a convolution's weight by an op of its CPU build."""
    linear._cpu_skip_gemm_dispatch = True
