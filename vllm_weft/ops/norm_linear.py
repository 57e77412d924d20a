"""A projection of a few tokens, with the add and norm before it and the activation after it.

A backend supplies:

    norm_linear(out, residual_out, norm_out, x, residual, gamma, epsilon, weight, bias,
                activation, constant_weight)

The three outputs are contiguous. `residual_out` is None without a `residual`, and `norm_out` is
None without `return_norm`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.rms_norm import check_norm, normalize
from vllm_weft.ops.samples import Inputs, Sample

MAX_TOKENS = 16
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def check_activation(activation: str, out_features: int) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; expected one of {', '.join(ACTIVATIONS)}")
    if out_features % 2:
        raise ValueError(f"out_features={out_features} must be even for a gated activation")


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    epsilon: float | None,
    gamma: Tensor | None,
    residual: Tensor | None,
    return_norm: bool,
    constant_weight: bool,
) -> str | None:
    if x.dim() != 2 or weight.dim() != 2 or x.shape[1] != weight.shape[1] or not weight.numel():
        raise ValueError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}; "
            "expected [num_tokens, in_features] and [out_features, in_features]"
        )
    if weight.dtype != x.dtype:
        raise ValueError(f"weight is {weight.dtype}, but x is {x.dtype}")
    checks.check_same_device(x=x, weight=weight, bias=bias)
    checks.check_shape("bias", bias, weight.shape[:1])
    if activation is not None:
        check_activation(activation, weight.shape[0])
    if epsilon is None and (gamma is not None or residual is not None or return_norm):
        raise ValueError("epsilon is None, but gamma, residual or return_norm is given")
    reason = check_norm(x, residual, gamma) or checks.get_unsupported_tensor_reason(weight, bias)
    if gamma is not None and gamma.dtype not in (x.dtype, torch.float32):
        return f"no kernel for {gamma.dtype} gamma with {x.dtype} x"
    return f"num_tokens={x.shape[0]} exceeds {MAX_TOKENS}" if x.shape[0] > MAX_TOKENS else reason


def _launch(
    kernels: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    epsilon: float | None,
    gamma: Tensor | None,
    residual: Tensor | None,
    return_norm: bool,
    constant_weight: bool,
) -> list[Tensor]:
    out = x.new_empty((x.shape[0], weight.shape[0] // (2 if activation else 1)))
    residual_out = None if residual is None else x.new_empty(x.shape)
    norm_out = x.new_empty(x.shape) if return_norm else None
    if x.numel():
        kernels.norm_linear(
            out,
            residual_out,
            norm_out,
            x,
            residual,
            gamma,
            epsilon,
            weight,
            bias,
            activation,
            constant_weight,
        )
    return [tensor for tensor in (out, residual_out, norm_out) if tensor is not None]


def _make_sample(
    out_features: int,
    in_features: int,
    activation: str | None = None,
    *,
    norm: bool = False,
    add: bool = False,
    return_norm: bool = False,
    bias: bool = False,
) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        return (
            inputs.randn_per_token(in_features + 16)[:, :in_features],
            inputs.randn(out_features, in_features, scale=in_features**-0.5),
            inputs.randn(out_features) if bias else None,
            activation,
            *((1e-6, inputs.norm_weight(in_features)) if norm else (None, None)),
            inputs.randn_per_token(in_features) if add else None,
            return_norm,
        )

    return build


@define(
    check=_check,
    launch=_launch,
    max_tokens=MAX_TOKENS,
    samples={
        "plain": _make_sample(40, 4096),
        "odd sizes, bias": _make_sample(37, 769, bias=True),
        "router": _make_sample(24, 2048, norm=True, add=True, return_norm=True),
        "wide, first layer": _make_sample(8, 9000, norm=True, return_norm=True),
        "large, silu": _make_sample(330, 2600, "silu", norm=True, add=True, return_norm=True),
        "large, bias": _make_sample(203, 4100, bias=True),
        "silu": _make_sample(44, 1024, "silu", norm=True, add=True),
        "gelu, bias": _make_sample(18, 96, "gelu", bias=True),
        "gelu_tanh": _make_sample(32, 2560, "gelu_tanh", norm=True),
    },
)
def norm_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    epsilon: float | None = None,
    gamma: Tensor | None = None,
    residual: Tensor | None = None,
    return_norm: bool = False,
    constant_weight: bool = False,
) -> list[Tensor]:
    """`x @ weight.T + bias`; then the sum if there is a `residual`, and the norm if `return_norm`.

    With an `epsilon`, `x` plus `residual` is normalized first. With an `activation`, the first half
    of the outputs gates the second. `constant_weight` promises that no kernel in flight writes
    `weight`. Only then does the op start, and load `weight`, before those kernels finish.
    """
    extra_outputs = []
    if epsilon is not None:
        residual_out = x.float() if residual is None else x.float() + residual.float()
        if residual is not None:
            extra_outputs.append(residual_out.to(x.dtype).contiguous())
        x = normalize(residual_out, gamma, None, epsilon)[0].to(x.dtype)
    # A gate or up value can overflow fp16 where their product does not.
    dtype = torch.float32 if activation and x.dtype == torch.float16 else x.dtype
    out = functional.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    if activation is not None:
        gate, up = out.float().chunk(2, -1)
        out = (ACTIVATIONS[activation](gate) * up).to(x.dtype)
    return [out, *extra_outputs, x] if return_norm else [out, *extra_outputs]
