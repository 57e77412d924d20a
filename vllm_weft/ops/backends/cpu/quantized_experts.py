"""See csrc/cpu/experts.cpp."""

from typing import Any

from torch import Tensor

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths
from vllm_weft.ops.weight_format import PackedWeight

_quantized_experts = get_kernel("quantized_experts")


def quantized_experts(
    out: Tensor,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13: PackedWeight,
    w2: PackedWeight,
    *args: Any,
) -> None:
    weights = w13.values, w13.scale, w13.bias, *w2
    _quantized_experts(out, x.contiguous(), topk_weights.float(), topk_ids, *weights, *args)


register_fast_paths(quantized_experts="quantized_experts_op")
