"""A linear layer on weights as the checkpoint stores them, so that none is copied or repacked.

A backend supplies `linear(out, x, weight, bias)`. `x` is `[num_tokens, in_features]` with any row
stride; the other tensors are contiguous.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    checks.check_same_device(x=x, weight=weight, bias=bias)
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}; "
            "expected [..., in_features] and [out_features, in_features]"
        )
    checks.check_shape("bias", bias, (weight.shape[0],))
    checks.check_dtype("weight", weight, x.dtype)
    checks.check_dtype("bias", bias, x.dtype)
    if not weight.is_contiguous() or not weight.numel():
        return "weight is strided or empty"
    return checks.get_unsupported_tensor_reason(x, bias)


def _launch(kernels: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out_features, in_features = weight.shape
    out = x.new_empty((*x.shape[:-1], out_features))
    if out.numel():
        kernels.linear(out.view(-1, out_features), x.reshape(-1, in_features), weight, bias)
    return out


def _make_sample(
    out_features: int, in_features: int, *, bias: bool = False, padding: int = 0
) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        return (
            inputs.randn_per_token(in_features + padding)[:, :in_features],
            inputs.randn(out_features, in_features, scale=in_features**-0.5),
            inputs.randn(out_features) if bias else None,
        )

    return build


@define(
    check=_check,
    launch=_launch,
    samples={
        "960 x 576": _make_sample(960, 576),
        "odd sizes, bias": _make_sample(101, 769, bias=True),
        "column slice": _make_sample(50, 1536, padding=576),
        "one output": _make_sample(1, 6),
    },
)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, summed in fp32 and rounded once."""
    return functional.linear(x, weight, bias).contiguous()
