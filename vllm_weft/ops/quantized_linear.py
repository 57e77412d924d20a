"""A linear layer on a weight in any format of `weight_format`.

A backend supplies `quantized_linear(out, x, weight)`, where `weight` is a `PackedWeight`. `x` is
`[num_tokens, in_features]` with any row stride; the other tensors are contiguous.
"""

from typing import Any

from torch import Tensor

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample
from vllm_weft.ops.weight_format import (
    FP8_BLOCK,
    FP8_CHANNEL,
    MXFP4,
    PackedWeight,
    WeightFormat,
    quantize_weight,
)


def _check(x: Tensor, *weight_fields: Any) -> str | None:
    weight = PackedWeight(*weight_fields)
    checks.check_same_device(x=x, weight=weight.values)
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x has shape {list(x.shape)} and the unpacked weight {list(weight.shape)}; "
            "expected [..., in_features] and [out_features, in_features]"
        )
    return weight.check("weight", "bias", x)


def _launch(kernels: Any, x: Tensor, *weight_fields: Any) -> Tensor:
    weight = PackedWeight(*weight_fields)
    out_features, in_features = weight.shape
    out = x.new_empty((*x.shape[:-1], out_features))
    if out.numel():
        kernels.quantized_linear(out.view(-1, out_features), x.reshape(-1, in_features), weight)
    return out


def _make_sample(
    out_features: int, in_features: int, weight_format: WeightFormat, *, bias: bool = False
) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        matrix = inputs.randn(out_features, in_features, scale=in_features**-0.5)
        weight = quantize_weight(matrix, weight_format)
        return (
            inputs.randn_per_token(in_features + 8)[:, :in_features],
            *weight._replace(bias=inputs.randn(out_features) if bias else None),
        )

    return build


@define(
    check=_check,
    launch=_launch,
    samples={
        "MXFP4, bias": _make_sample(101, 96, MXFP4, bias=True),
        "FP8 by channel, bias": _make_sample(50, 1040, FP8_CHANNEL, bias=True),
        "FP8, partial blocks": _make_sample(300, 336, FP8_BLOCK),
    },
)
def quantized_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None = None,
    block_n: int = 1,
    block_k: int = 0,
) -> Tensor:
    """`x @ weight.T + bias` with the weight dequantized to fp32, rounded once to `x.dtype`."""
    packed = PackedWeight(weight, weight_scale, bias, block_n, block_k)
    return packed.project(x).to(x.dtype).contiguous()
