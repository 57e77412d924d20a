"""RMSNorm, with an optional sum of partials and add before it, and FP8 quantization after it."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_weft.ops.backends.triton import tiling
from vllm_weft.ops.backends.triton.config import NormConfig
from vllm_weft.ops.backends.triton.device_functions import (
    FP8_MAX,
    clamp_to_fp8,
    load_f32,
    round_to_dtype,
)
from vllm_weft.ops.backends.triton.launch import cdiv, kernel, wait_for_pdl


@triton.jit
def load_sum(
    x: tl.tensor,
    residual: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    HIDDEN_SIZE: tl.constexpr = 0,
    NUM_PARTIALS: tl.constexpr = 1,
) -> tl.tensor:
    """Columns of `x`, summed over its `NUM_PARTIALS` adjacent rows, plus those of `residual`."""
    acc = load_f32(x + column, mask)
    for partial in tl.static_range(1, NUM_PARTIALS):
        acc += load_f32(x + partial * HIDDEN_SIZE + column, mask)
    if residual is not None:
        if NUM_PARTIALS > 1 or x.dtype.element_ty != residual.dtype.element_ty:
            acc = round_to_dtype(acc, residual)  # As if the sum of partials had been stored.
        acc += load_f32(residual + column, mask)
    return acc


@triton.jit
def _quantize(
    y: tl.tensor,
    scales: tl.tensor,
    group_stride: tl.tensor,
    is_valid: tl.tensor,
    min_scale: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    POWER_OF_2_SCALES: tl.constexpr,
) -> tl.tensor:
    """Store a scale for each `GROUP_SIZE` columns of `y`, and return `y` divided by it."""
    num_groups: tl.constexpr = y.shape[1] // GROUP_SIZE
    grouped = tl.reshape(y, (y.shape[0], num_groups, GROUP_SIZE))
    scale = tl.maximum(tl.max(tl.abs(grouped), 2) / FP8_MAX, min_scale)
    if POWER_OF_2_SCALES:  # Round the exponent up.
        bits = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scale = bits.to(tl.float32, bitcast=True)
    group = tl.arange(0, num_groups)[None, :]
    tl.store(
        scales + group.to(tl.int64) * group_stride,
        scale,
        is_valid & (group * GROUP_SIZE < HIDDEN_SIZE),
    )
    return tl.reshape(clamp_to_fp8(grouped * (1.0 / scale)[:, :, None]), y.shape)


@triton.jit
def normalize_rows(
    y: tl.tensor,
    residual_out: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    epsilon: tl.tensor,
    is_valid: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_PARTIALS: tl.constexpr = 1,
    scales: tl.tensor = None,
    group_stride: tl.tensor = 0,
    min_scale: tl.tensor = 0.0,
    GROUP_SIZE: tl.constexpr = 0,
    POWER_OF_2_SCALES: tl.constexpr = False,
) -> tl.tensor:
    """Normalize the rows at these `[BLOCK_M, 1]` pointers; return their reciprocal RMS.

    A row that fits `BLOCK_K` is read once and stays in registers. A wider one is read twice.
    """
    lane = tl.arange(0, BLOCK_K)[None, :]
    if HIDDEN_SIZE > BLOCK_K:
        squares = tl.zeros((is_valid.shape[0], BLOCK_K), tl.float32)
        for start in range(0, HIDDEN_SIZE, BLOCK_K):
            column = start + lane
            values = load_sum(
                x, residual, column, is_valid & (column < HIDDEN_SIZE), HIDDEN_SIZE, NUM_PARTIALS
            )
            squares += values * values
        rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / HIDDEN_SIZE + epsilon)
    else:
        rstd = tl.zeros(is_valid.shape, tl.float32)
    for start in range(0, HIDDEN_SIZE, BLOCK_K):
        column = start + lane
        mask = is_valid & (column < HIDDEN_SIZE)
        values = load_sum(x, residual, column, mask, HIDDEN_SIZE, NUM_PARTIALS)
        if gamma is not None:
            weight = load_f32(gamma + column, mask)
        if residual_out is not None:
            tl.store(residual_out + column, values, mask)
        if HIDDEN_SIZE <= BLOCK_K:
            rstd = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / HIDDEN_SIZE + epsilon)
        values *= rstd
        if gamma is not None:
            values = (values if scales is not None else round_to_dtype(values, gamma)) * weight
        if beta is not None:
            values += load_f32(beta + column, mask)
        if scales is not None:
            values = _quantize(
                values,
                scales,
                group_stride,
                is_valid,
                min_scale,
                HIDDEN_SIZE,
                GROUP_SIZE,
                POWER_OF_2_SCALES,
            )
        if y is not None:
            tl.store(y + column, values, mask)
    return rstd


@triton.jit
def _offset_rows(
    base: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    STRIDE_DIVISOR: tl.constexpr,
) -> tl.tensor:
    """Pointers to the rows. Dividing and multiplying a stride proves its alignment to Triton."""
    base += token * (token_stride // STRIDE_DIVISOR * STRIDE_DIVISOR)
    if head is not None:
        base += head * (head_stride // STRIDE_DIVISOR * STRIDE_DIVISOR)
    return base


# In a `[batch, sequence, hidden]` input, `num_heads` is the sequence length and scales the strides.
@kernel(
    do_not_specialize=(
        "num_rows",
        "num_heads",
        "group_stride",
        *(
            f"{name}_{dim}_stride"
            for name in ("y", "residual_out", "x", "residual")
            for dim in ("token", "head")
        ),
    )
)
def _rms_norm(
    y: tl.tensor,
    y_token_stride: int,
    y_head_stride: int,
    residual_out: tl.tensor,
    residual_out_token_stride: int,
    residual_out_head_stride: int,
    x: tl.tensor,
    x_token_stride: int,
    x_head_stride: int,
    residual: tl.tensor,
    residual_token_stride: int,
    residual_head_stride: int,
    rstd: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    epsilon: float,
    num_rows: int,
    num_heads: int,
    scales: tl.tensor,
    scale_stride: int,
    group_stride: int,
    min_scale: float,
    HAS_HEADS: tl.constexpr,
    STRIDE_DIVISOR: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    POWER_OF_2_SCALES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`y = rms_norm(x + residual) * gamma + beta`; in FP8 if there are `scales`.

    Tensors are `[num_tokens, HIDDEN_SIZE]`, or `[num_tokens, num_heads, HIDDEN_SIZE]` with
    `HAS_HEADS`. `x` may have `NUM_PARTIALS` adjacent rows for each, which are summed first.

    A program takes `BLOCK_M` rows: one if `HIDDEN_SIZE` is large, else enough to fill its warps.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    is_valid = row < num_rows
    if HAS_HEADS:  # A 64-bit division would be a subroutine call.
        token = (row.to(tl.int32) // num_heads).to(tl.int64)
        head = (row.to(tl.int32) % num_heads).to(tl.int64)
    else:
        token, head = row, None
    y = _offset_rows(y, token, head, y_token_stride, y_head_stride, STRIDE_DIVISOR)
    x = _offset_rows(x, token, head, x_token_stride, x_head_stride, STRIDE_DIVISOR)
    if residual_out is not None:
        residual_out = _offset_rows(
            residual_out,
            token,
            head,
            residual_out_token_stride,
            residual_out_head_stride,
            STRIDE_DIVISOR,
        )
    if residual is not None:
        residual = _offset_rows(
            residual, token, head, residual_token_stride, residual_head_stride, STRIDE_DIVISOR
        )
    wait_for_pdl(PDL)
    row_rstd = normalize_rows(
        y,
        residual_out,
        x,
        residual,
        gamma,
        beta,
        epsilon,
        is_valid,
        HIDDEN_SIZE,
        BLOCK_K,
        NUM_PARTIALS,
        None if scales is None else scales + row * scale_stride,
        group_stride,
        min_scale,
        GROUP_SIZE if GROUP_SIZE else BLOCK_K,
        POWER_OF_2_SCALES,
    )
    if rstd is not None:
        tl.store(rstd + row, row_rstd, is_valid)


def rms_norm(
    y: Tensor,
    rstd: Tensor | None,
    residual_out: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    *,
    num_partials: int = 1,
    scales: Tensor | None = None,
    group: int = 0,
    least_scale: float = 0.0,
    power_of_2: bool = False,
    config: NormConfig | None = None,
    **launch_options: bool,
) -> None:
    shape = y.shape
    has_heads = len(shape) == 3
    num_heads, hidden_size = shape[1] if has_heads else 1, shape[-1]
    num_rows = shape[0] * num_heads
    operands: list[Tensor | int | None] = []
    stride_bits = 16  # Triton uses no larger divisor.
    for tensor in (y, residual_out, x, residual):
        if tensor is None:
            operands += None, 0, 0
        else:
            strides = tensor.stride()
            token_stride, head_stride = strides[0], strides[1] if has_heads else 0
            operands += tensor, token_stride, head_stride
            stride_bits |= token_stride | head_stride
    if (stride_bits | num_rows) >> 31:
        all_strides = [t.stride() for t in (y, residual_out, x, residual) if t is not None]
        raise ValueError(f"num_rows={num_rows} and strides={all_strides} must be below 2^31")
    config = config or tiling.get_norm_config(hidden_size, num_partials)
    _rms_norm(
        cdiv(num_rows, config.BLOCK_M),
        *operands,
        rstd,
        gamma,
        beta,
        epsilon,
        num_rows,
        num_heads,
        scales,
        *((0, 0) if scales is None else scales.stride()),
        least_scale,
        HAS_HEADS=has_heads,
        STRIDE_DIVISOR=stride_bits & -stride_bits,
        HIDDEN_SIZE=hidden_size,
        NUM_PARTIALS=num_partials,
        GROUP_SIZE=group,
        POWER_OF_2_SCALES=power_of_2,
        **config.kwargs,
        **launch_options,
    )
