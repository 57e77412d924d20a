"""See csrc/cpu/experts.cpp."""

from typing import Any

from torch import Tensor

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths
from vllm_weft.ops.backends.cpu.rms_norm import rms_norm
from vllm_weft.ops.experts import AddNormArgs

_experts = get_kernel("experts")


def experts(
    out: Tensor, norm: AddNormArgs | None, x: Tensor, topk_weights: Tensor, *args: Any
) -> None:
    _experts(out, x.contiguous(), topk_weights.float(), *args)
    if norm:
        residual_out, residual, gamma, epsilon = norm
        rms_norm(out, None, residual_out, out, residual, gamma, None, epsilon)


register_fast_paths(experts="experts_op")
