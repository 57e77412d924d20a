"""Add, RMSNorm and dynamic FP8 quantization, with a scale for each token or group of channels.

A backend supplies `rms_norm`, as in rms_norm.py but with `y` in FP8, and with four more keywords:
the output `scales`, and the op's `group_size`, `min_scale` and `power_of_2_scales` as `group`,
`least_scale` and `power_of_2`.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.rms_norm import check_norm, normalize
from vllm_weft.ops.samples import Sample

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
MIN_SCALE = 1 / (FP8_MAX * 512)
MAX_HIDDEN_SIZE = 16384


def get_unsupported_shape_reason(hidden_size: int, group_size: int) -> str | None:
    if hidden_size > MAX_HIDDEN_SIZE:
        return f"hidden_size={hidden_size} exceeds {MAX_HIDDEN_SIZE}"
    if group_size & (group_size - 1):
        return f"group_size={group_size} is not a power of two"
    return None


def _check(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor | None,
    epsilon: float,
    group_size: int,
    *_: Any,
) -> str | None:
    reason = check_norm(x, residual, gamma)
    if x.dim() != 2 or group_size < 0 or (group_size and x.shape[1] % group_size):
        raise ValueError(
            f"x has shape {list(x.shape)}; "
            f"expected [num_tokens, a multiple of group_size={group_size}]"
        )
    reason = reason or checks.get_unsupported_fp8_reason(x.device)
    return reason or get_unsupported_shape_reason(x.shape[1], group_size)


def _allocate_outputs(
    x: Tensor, residual: Tensor | None, group_size: int, scale_alignment: int
) -> list[Tensor]:
    num_tokens, hidden_size = x.shape
    num_groups = hidden_size // group_size if group_size else 1
    padded_tokens = (num_tokens + scale_alignment - 1) // max(scale_alignment, 1) * scale_alignment
    strides = (1, padded_tokens) if scale_alignment else (num_groups, 1)
    scales = x.new_empty_strided((num_tokens, num_groups), strides, dtype=torch.float32)
    outputs = [x.new_empty(x.shape, dtype=FP8), scales]
    return outputs if residual is None else [*outputs, x.new_empty(x.shape)]


def _launch(
    kernels: Any,
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor | None,
    epsilon: float,
    group_size: int,
    scale_alignment: int,
    power_of_2_scales: bool,
    min_scale: float,
) -> list[Tensor]:
    outputs = _allocate_outputs(x, residual, group_size, scale_alignment)
    y, scales, residual_out = (*outputs, None)[:3]
    if x.numel():
        options = {"group": group_size, "least_scale": min_scale, "power_of_2": power_of_2_scales}
        kernels.rms_norm(
            y, None, residual_out, x, residual, gamma, None, epsilon, scales=scales, **options
        )
    return outputs


def _make_sample(hidden_size: int, *options: Any, add: bool = True) -> Sample:
    return lambda inputs: (
        inputs.randn_per_token(hidden_size),
        inputs.randn_per_token(hidden_size) if add else None,
        inputs.norm_weight(hidden_size),
        1e-6,
        *options,
    )


@define(
    check=_check,
    launch=_launch,
    samples={
        "width 4096": _make_sample(4096),
        "width 4096, groups of 128": _make_sample(4096, 128, 1),
        "width 5120": _make_sample(5120),
        "width 7168, groups of 128": _make_sample(7168, 128),
        "odd width, no add": _make_sample(769, add=False),
        "narrow, scales in powers of two": _make_sample(192, 64, 4, True),
    },
)
def add_rms_norm_fp8(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor | None,
    epsilon: float,
    group_size: int = 0,
    scale_alignment: int = 0,
    power_of_2_scales: bool = False,
    min_scale: float = MIN_SCALE,
) -> list[Tensor]:
    """The normalized sum in FP8, its scales, and the sum if there is a `residual`.

    Each `group_size` channels share a scale; 0 means one scale for each token. With a
    `scale_alignment` the scales are column-major, and a column's stride is a multiple of it. The
    norm is quantized from fp32, without rounding to the input's dtype.
    """
    outputs = _allocate_outputs(x, residual, group_size, scale_alignment)
    residual_out = x.float() if residual is None else x.float() + residual.float()
    y, _ = normalize(residual_out, None if gamma is None else gamma.float(), None, epsilon)
    y = y.unflatten(1, (-1, group_size or x.shape[1]))
    scales = (y.abs().amax(2) / FP8_MAX).clamp(min=min_scale)
    if power_of_2_scales:
        scales = scales.log2().ceil().exp2()
    y = (y / scales[..., None]).clamp(-FP8_MAX, FP8_MAX).flatten(1)
    return [
        out.copy_(result) for out, result in zip(outputs, (y, scales, residual_out), strict=False)
    ]
