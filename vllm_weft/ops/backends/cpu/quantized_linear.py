"""See csrc/cpu/linear.cpp."""

from torch import Tensor

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths
from vllm_weft.ops.weight_format import PackedWeight

_quantized_linear = get_kernel("quantized_linear")


def quantized_linear(out: Tensor, x: Tensor, weight: PackedWeight) -> None:
    _quantized_linear(out, x, *weight)


register_fast_paths(quantized_linear="quantized_linear_op")
