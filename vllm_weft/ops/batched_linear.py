"""A linear layer for each head, as MLA's absorbed projections are.

A backend supplies `batched_linear`, with the op's arguments. Each head's weight is contiguous. The
leading dimensions of `out` and `x` may have any strides.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample


def _check(out: Tensor, x: Tensor, weight: Tensor) -> str | None:
    checks.check_same_device(x=x, out=out, weight=weight)
    if x.dim() != 3 or weight.dim() != 3 or x.shape[1:] != weight.shape[::2]:
        raise ValueError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}; expected "
            "[num_tokens, num_heads, in_features] and [num_heads, out_features, in_features]"
        )
    checks.check_shape("out", out, (x.shape[0], *weight.shape[:2]))
    checks.check_dtype("out", out, x.dtype)
    checks.check_dtype("weight", weight, x.dtype)
    if not weight.numel() or weight.stride(1) != weight.shape[2]:
        return "a head's weight is strided or empty"
    return checks.get_unsupported_tensor_reason(out, x, weight)


def _launch(kernels: Any, out: Tensor, x: Tensor, weight: Tensor) -> None:
    if out.numel():
        kernels.batched_linear(out, x, weight)


def _make_sample(num_heads: int, out_features: int, in_features: int, padding: int = 0) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        weight = inputs.randn(num_heads, out_features + padding, in_features)
        return (
            inputs.randn_per_token(num_heads, out_features + padding)[..., padding:],
            inputs.randn_per_token(num_heads, in_features + padding)[..., :in_features],
            weight.mul_(in_features**-0.5)[:, padding:],
        )

    return build


@define(
    check=_check,
    launch=_launch,
    mutates=("out",),
    samples={
        "4 heads of 128 x 192": _make_sample(4, 128, 192),
        "odd sizes, slices": _make_sample(3, 53, 21, padding=7),
    },
)
def batched_linear(out: Tensor, x: Tensor, weight: Tensor) -> None:
    """`out[:, h] = x[:, h] @ weight[h].T`, summed in fp32 and rounded once."""
    out.copy_(torch.bmm(x.transpose(0, 1), weight.mT).transpose(0, 1))
