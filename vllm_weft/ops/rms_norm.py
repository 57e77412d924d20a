"""RMSNorm over the last dimension: plain, after an add, and after an add in place.

A backend supplies one function for all three:

    rms_norm(y, rstd, residual_out, x, residual, gamma, beta, epsilon)

`x`, `residual`, `y` and `residual_out` are `[num_tokens, hidden_size]` or
`[num_tokens, num_heads, head_size]`, with any strides on the leading dimensions. `rstd` is
contiguous. `y` may be `x`, and `residual_out` may be `residual`. `rstd`, `gamma` and `beta` may be
None; so may `residual` and `residual_out`, together.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample


def normalize(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Normalized rows and their reciprocal RMS, in fp32. Rounds where vLLM's IR ops round."""
    x = x.float()
    rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)
    y = x * rstd
    if gamma is not None:
        y = y.to(gamma.dtype).float() * gamma.float()
    return (y if beta is None else y + beta.float()).contiguous(), rstd.contiguous()


def check_norm(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None = None,
    names: tuple[str, str] = ("x", "residual"),
) -> str | None:
    """`names` are the op's own for `x` and `residual`."""
    if not x.dim():
        raise ValueError(f"{names[0]} has shape []; expected a dimension to normalize over")
    checks.check_same_device(**{names[0]: x, names[1]: residual}, gamma=gamma, beta=beta)
    shape = x.shape
    checks.check_shape(names[1], residual, shape)
    checks.check_shape("gamma", gamma, (shape[-1],))
    checks.check_shape("beta", beta, (shape[-1],))
    if residual is not None and residual.dtype != x.dtype:
        return f"{names[0]} is {x.dtype}, but {names[1]} is {residual.dtype}"
    if not shape[-1]:
        return "hidden_size=0 is not supported"
    if len(shape) > 3 and not (
        x.is_contiguous() and (residual is None or residual.is_contiguous())
    ):
        return f"a strided input with {len(shape)} dimensions is not supported"
    return checks.get_unsupported_tensor_reason(x, residual, gamma, beta)


def _launch_norm(
    kernels: Any,
    y: Tensor,
    rstd: Tensor | None,
    residual_out: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    *weights_and_epsilon: Any,
) -> None:
    if not x.numel():
        return
    tensors = [y, rstd, residual_out, x, residual]
    if x.dim() not in (2, 3):
        tensors = [t if t is None else t.reshape(-1, t.shape[-1]) for t in tensors]
    kernels.rms_norm(*tensors, *weights_and_epsilon)


def _launch_plain(kernels: Any, x: Tensor, gamma: Tensor | None, epsilon: float) -> Tensor:
    y = x.new_empty(x.shape)
    _launch_norm(kernels, y, None, None, x, None, gamma, None, epsilon)
    return y


def _launch_add(
    kernels: Any, x1: Tensor, x2: Tensor, gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    shape = x1.shape
    y, residual_out = x1.new_empty(shape), x1.new_empty(shape)
    rstd = x1.new_empty((*shape[:-1], 1), dtype=torch.float32)
    _launch_norm(kernels, y, rstd, residual_out, x1, x2, gamma, beta, epsilon)
    return y, rstd, residual_out


def _launch_in_place(
    kernels: Any, x: Tensor, residual: Tensor, gamma: Tensor | None, epsilon: float
) -> None:
    _launch_norm(kernels, x, None, residual, x, residual, gamma, None, epsilon)


def _make_large_input(inputs: Inputs) -> Tensor:
    """Finite in fp16, while the sum of two is not."""
    return inputs.randn_per_token(64).fill_(40000)


_ADD_SAMPLES: dict[str, Sample] = {
    "width 4096": lambda inputs: (
        inputs.randn_per_token(4096),
        inputs.randn_per_token(4096),
        inputs.norm_weight(4096),
    ),
    "width 2880": lambda inputs: (
        inputs.randn_per_token(2880),
        inputs.randn_per_token(2880),
        inputs.norm_weight(2880),
    ),
    "odd width": lambda inputs: (
        inputs.randn_per_token(769),
        inputs.randn_per_token(769),
        inputs.norm_weight(769),
    ),
    "very wide": lambda inputs: (
        inputs.randn_per_token(70001),
        inputs.randn_per_token(70001),
        inputs.norm_weight(70001),
    ),
    "column slice": lambda inputs: (
        inputs.randn_per_token(2112)[:, :1536],
        inputs.randn_per_token(1536),
        inputs.norm_weight(1536),
    ),
    "heads": lambda inputs: (
        inputs.randn_per_token(9, 80)[:, 2:7],
        inputs.randn_per_token(5, 80),
        inputs.norm_weight(80),
    ),
    "four dimensions": lambda inputs: (
        inputs.randn_per_token(2, 3, 32),
        inputs.randn_per_token(2, 3, 32),
        inputs.norm_weight(32),
    ),
    "every other column": lambda inputs: (
        inputs.randn_per_token(128)[:, ::2],
        inputs.randn_per_token(64),
        inputs.norm_weight(64),
    ),
    "fp32 weight": lambda inputs: (
        inputs.randn_per_token(512),
        inputs.randn_per_token(512),
        inputs.norm_weight(512, torch.float32),
    ),
    "no weight": lambda inputs: (inputs.randn_per_token(512), inputs.randn_per_token(512), None),
    "sum overflows fp16": lambda inputs: (
        _make_large_input(inputs),
        _make_large_input(inputs),
        inputs.norm_weight(64),
    ),
}


def _append_args(sample: Sample, *extra_args: Any) -> Sample:
    return lambda inputs: (*sample(inputs), *extra_args)


def _drop_residual(sample: Sample) -> Sample:
    return lambda inputs: (*sample(inputs)[::2], 1e-6)


@define(
    check=lambda x, gamma, epsilon: check_norm(x, None, gamma),
    launch=_launch_plain,
    samples={name: _drop_residual(sample) for name, sample in _ADD_SAMPLES.items()},
)
def rms_norm(x: Tensor, gamma: Tensor | None, epsilon: float) -> Tensor:
    """`x` normalized, times `gamma`."""
    return normalize(x, gamma, None, epsilon)[0].to(x.dtype)


@define(
    check=lambda x1, x2, gamma, beta, epsilon: check_norm(x1, x2, gamma, beta, ("x1", "x2")),
    launch=_launch_add,
    samples={
        **_ADD_SAMPLES,
        "bias": lambda inputs: (
            inputs.randn_per_token(769),
            inputs.randn_per_token(769),
            inputs.norm_weight(769),
            inputs.randn(769),
            1e-2,
        ),
    },
)
def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor | None, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalized sum times `gamma` plus `beta`, its reciprocal RMS, and the sum."""
    residual_out = x1.float() + x2.float()
    y, rstd = normalize(residual_out, gamma, beta, epsilon)
    return y.to(x1.dtype), rstd, residual_out.to(x1.dtype).contiguous()


@define(
    check=lambda x, residual, gamma, epsilon: check_norm(x, residual, gamma),
    launch=_launch_in_place,
    samples={name: _append_args(sample, 1e-5) for name, sample in _ADD_SAMPLES.items()},
    mutates=("x", "residual"),
)
def add_rms_norm_(x: Tensor, residual: Tensor, gamma: Tensor | None, epsilon: float) -> None:
    """Leave the sum in `residual`, and the normalized sum times `gamma` in `x`."""
    y, _, residual_out = npu_add_rms_norm_bias.reference(x, residual, gamma, None, epsilon)
    x.copy_(y)
    residual.copy_(residual_out)
