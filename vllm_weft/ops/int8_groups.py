"""Activations as int8, with one bf16 scale for each group of channels: the format of a message.

A backend supplies

    convert_int8_groups(out, out_scales, x, scales)

`x` is `[num_tokens, num_terms, hidden_size]`, and `out` is its fp32 sum over the terms. Each is
int8 if it has scales, and a float type if not. Last dimensions and the outputs are contiguous.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample

GROUP_SIZE, INT8_MAX, SCALE_DTYPE = 64, 127, torch.bfloat16
# A normal number, so that no platform flushes it to zero.
MIN_SCALE = 2.0**-100
# The relative error that two quantizations may add to a sum, outlier channels included.
TOLERANCE = 0.04


def allocate_quantized(x: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    """Uninitialized values of `shape` and their scales, on the device of `x`."""
    scales_shape = *shape[:-1], (shape[-1] + GROUP_SIZE - 1) // GROUP_SIZE
    return x.new_empty(shape, dtype=torch.int8), x.new_empty(scales_shape, dtype=SCALE_DTYPE)


def _check_activations(x: Tensor) -> str | None:
    if x.dim() != 2 or not x.shape[1]:
        raise ValueError(f"x has shape {list(x.shape)}; expected [num_tokens, hidden_size]")
    return checks.get_unsupported_tensor_reason(x)


def _check_terms(values: Tensor, scales: Tensor, dtype: torch.dtype = SCALE_DTYPE) -> str | None:
    if values.dim() != 3 or 0 in values.shape[1:]:
        raise ValueError(
            f"values has shape {list(values.shape)}; expected [num_tokens, num_terms, hidden_size]"
        )
    checks.check_same_device(values=values, scales=scales)
    checks.check_dtype("values", values, torch.int8)
    checks.check_dtype("scales", scales, SCALE_DTYPE)
    checks.check_shape("scales", scales, (*values.shape[:2], -(-values.shape[2] // GROUP_SIZE)))
    if dtype not in checks.KERNEL_DTYPES:
        return f"dtype={dtype} is not supported"
    is_contiguous = all(x.stride(2) == 1 or x.shape[2] == 1 for x in (values, scales))
    return None if is_contiguous else "the last dimension is not contiguous"


def _launch_quantize(kernels: Any, x: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    outputs = allocate_quantized(x, x.shape[0], x.shape[2])
    if x.numel():
        kernels.convert_int8_groups(*outputs, x, scales)
    return outputs


def _launch_sum(kernels: Any, values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    out = values.new_empty((values.shape[0], values.shape[2]), dtype=dtype)
    if out.numel():
        kernels.convert_int8_groups(out, None, values, scales)
    return out


def _make_terms_sample(num_terms: int, hidden_size: int, has_dtype: bool) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        x = inputs.randn(num_terms * inputs.num_tokens, hidden_size)
        terms = (
            tensor.unflatten(0, (num_terms, inputs.num_tokens)).transpose(0, 1)
            for tensor in quantize_int8.reference(x)
        )
        return (*terms, inputs.dtype) if has_dtype else tuple(terms)

    return build


def _make_terms_samples(has_dtype: bool) -> dict[str, Sample]:
    return {
        "2 terms of 4096": _make_terms_sample(2, 4096, has_dtype),
        "3 terms, odd width": _make_terms_sample(3, 203, has_dtype),
    }


@define(
    check=_check_activations,
    launch=lambda kernels, x: _launch_quantize(kernels, x[:, None], None),
    samples={
        "width 4096": lambda inputs: (inputs.randn_per_token(4096),),
        "odd width": lambda inputs: (inputs.randn_per_token(210)[:, :203],),
    },
)
def quantize_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the scales. A group with a non-finite value decodes to NaN."""
    hidden_size = x.shape[1]
    groups = functional.pad(x.float(), (0, -hidden_size % GROUP_SIZE))
    groups = groups.unflatten(1, (-1, GROUP_SIZE))
    maxima = groups.abs().nan_to_num(torch.inf, torch.inf).amax(2)
    scales = (maxima * (1 / INT8_MAX)).clamp(min=MIN_SCALE).to(SCALE_DTYPE)
    values = (groups / scales[..., None] + 0.5).floor().nan_to_num(0).clamp(-INT8_MAX, INT8_MAX)
    return values.flatten(1)[:, :hidden_size].to(torch.int8).contiguous(), scales


@define(check=_check_terms, launch=_launch_sum, samples=_make_terms_samples(True))
def sum_int8(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Decode the terms of each token, add them in order in fp32, and round once."""
    terms = values * scales.float().repeat_interleave(GROUP_SIZE, 2)[..., : values.shape[2]]
    return sum(terms.unbind(1)[1:], terms[:, 0]).to(dtype).contiguous()


@define(check=_check_terms, launch=_launch_quantize, samples=_make_terms_samples(False))
def requantize_int8_sum(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """`quantize_int8` of the fp32 `sum_int8`, in one pass."""
    result: tuple[Tensor, Tensor] = quantize_int8.reference(
        sum_int8.reference(values, scales, torch.float32)
    )
    return result
