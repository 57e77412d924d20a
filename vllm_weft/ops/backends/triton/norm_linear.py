"""Projections of a few tokens, which are bound by the memory bandwidth for their weights.

No kernel splits the reduction across programs, so none needs a second launch to finish.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vllm_weft.ops.backends.triton import tiling
from vllm_weft.ops.backends.triton.device_functions import (
    act_and_mul,
    get_w13_row,
    load_f32,
    matmul,
)
from vllm_weft.ops.backends.triton.launch import (
    INTERPRETED,
    cdiv,
    kernel,
    next_power_of_2,
    wait_for_pdl,
)
from vllm_weft.ops.backends.triton.rms_norm import load_sum, normalize_rows, rms_norm


@triton.jit
def load_weights(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Weights are read once in a step, so they are evicted from L2 first."""
    return tl.load(pointers, mask, other=0.0, eviction_policy="evict_first")


@triton.jit
def prefetch_weights(
    rows: tl.tensor,
    row_mask: tl.tensor,
    IN_FEATURES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_BLOCKS: tl.constexpr,
) -> tl.tuple:
    """The first `PREFETCH_BLOCKS` blocks of the weight rows at the 3-D pointers `rows`."""
    blocks = ()
    for start in tl.static_range(0, min(IN_FEATURES, PREFETCH_BLOCKS * BLOCK_K), BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)[None, None, :]
        blocks += (load_weights(rows + column, row_mask & (column < IN_FEATURES)),)  # type: ignore[assignment]
    return blocks


@triton.jit
def _sum_within_thread(products: tl.tensor) -> tl.tensor:
    """Sum each eight consecutive elements of the last of three axes: one thread holds them."""
    shape: tl.constexpr = products.shape
    return tl.sum(tl.reshape(products, (shape[0], shape[1], shape[2] // 8, 8)), 3)


@triton.jit
def multiply_rows(
    rows: tl.tensor,
    row_mask: tl.tensor,
    prefetched: tl.tuple,
    x: tl.tensor,
    is_valid: tl.tensor,
    IN_FEATURES: tl.constexpr,
    residual: tl.tensor = None,
    gamma: tl.tensor = None,
    HAS_NORM: tl.constexpr = False,
) -> tl.tuple:
    """Each thread's partial sums of the rows' dot products with `x`, and of `x` squared.

    `rows` and `x` are 3-D pointers that broadcast; `prefetched` is from `prefetch_weights`.
    """
    BLOCK_K: tl.constexpr = prefetched[0].shape[2]
    acc, squares = 0.0, 0.0
    for index in tl.static_range((IN_FEATURES + BLOCK_K - 1) // BLOCK_K):
        column = index * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
        if index < len(prefetched):
            w = prefetched[index]
        else:
            w = load_weights(rows + column, row_mask & (column < IN_FEATURES))
        inputs = load_sum(x, residual, column, is_valid & (column < IN_FEATURES))
        if HAS_NORM:
            squares += _sum_within_thread(inputs * inputs)
        if gamma is not None:
            inputs *= load_f32(gamma + column, column < IN_FEATURES)
        acc += _sum_within_thread(w.to(tl.float32) * inputs)
    return acc, squares


@triton.jit
def get_weight_rows(
    index: tl.tensor,
    ACTIVATION: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    UP_FIRST: tl.constexpr = False,
) -> tl.tensor:
    """The weight row of each index. With an activation, gate and up rows alternate."""
    if ACTIVATION is not None:
        index = get_w13_row(index // 2, index % 2, INTERLEAVE, UP_FIRST)
    return index.to(tl.int64)


@triton.jit
def store_outputs(
    out: tl.tensor,
    result: tl.tensor,
    block: tl.tensor,
    is_valid: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Store `[BLOCK_M, BLOCK_N]` results at `[BLOCK_M, 1]` pointers, after any activation."""
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(result, (result.shape[0], result.shape[1] // 2, 2)))
        result = act_and_mul(gate, up, ACTIVATION)
    channel = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + channel, result, is_valid & (channel < NUM_OUTPUTS))


@triton.jit
def _add_bias_and_store(
    out: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    block: tl.tensor,
    token: tl.tensor,
    is_valid: tl.tensor,
    OUT_FEATURES: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    NUM_OUTPUTS: tl.constexpr = OUT_FEATURES if ACTIVATION is None else OUT_FEATURES // 2
    if bias is not None:
        index = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        result += load_f32(
            bias + get_weight_rows(index, ACTIVATION, NUM_OUTPUTS), index < OUT_FEATURES
        )
    store_outputs(
        out + token.to(tl.int64) * NUM_OUTPUTS, result, block, is_valid, NUM_OUTPUTS, ACTIVATION
    )


@kernel(do_not_specialize=("num_tokens",))
def _norm_linear(
    out: tl.tensor,
    residual_out: tl.tensor,
    norm_out: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    residual: tl.tensor,
    residual_stride: int,
    gamma: tl.tensor,
    epsilon: float,
    weight: tl.tensor,
    weight_stride: int,
    bias: tl.tensor,
    num_tokens: int,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    NORM_BLOCK_K: tl.constexpr,
    HAS_NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`act_and_mul(rms_norm(x + residual) @ weight.T + bias)`, as a GEMV for each token.

    `x` is `[num_tokens, IN_FEATURES]` and `weight` is `[OUT_FEATURES, IN_FEATURES]`.

    A program multiplies one token by `BLOCK_N` full rows, on the CUDA cores. It prefetches
    `PREFETCH_BLOCKS` blocks into registers while the previous kernel runs. The reciprocal RMS
    factors out of a dot product, so it is applied last and no load waits for it. One more program
    for each token writes `residual_out` and `norm_out`, if either is given.
    """
    NUM_NORM_PROGRAMS: tl.constexpr = 0 if residual_out is None and norm_out is None else 1
    token, block = tl.program_id(0) % num_tokens, tl.program_id(0) // num_tokens - NUM_NORM_PROGRAMS
    token = token.to(tl.int64)
    x += token * x_stride
    if residual is not None:
        residual += token * residual_stride
    if block < 0:
        wait_for_pdl(PDL)
        if NUM_NORM_PROGRAMS:
            normalize_rows(
                None if norm_out is None else norm_out + token * IN_FEATURES,
                None if residual_out is None else residual_out + token * IN_FEATURES,
                x,
                residual,
                gamma,
                None,
                epsilon,
                tl.full((1, 1), True, tl.int1),
                IN_FEATURES,
                NORM_BLOCK_K,
            )
    else:
        index = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :, None]
        rows = weight + get_weight_rows(index, ACTIVATION, OUT_FEATURES // 2) * weight_stride
        row_mask = True if OUT_FEATURES % BLOCK_N == 0 else index < OUT_FEATURES
        prefetched = prefetch_weights(rows, row_mask, IN_FEATURES, BLOCK_K, PREFETCH_BLOCKS)
        wait_for_pdl(PDL)
        acc, squares = multiply_rows(
            rows, row_mask, prefetched, x, True, IN_FEATURES, residual, gamma, HAS_NORM
        )
        result = tl.sum(acc, 2)
        if HAS_NORM:
            result *= tl.rsqrt(tl.sum(squares, 2) / IN_FEATURES + epsilon)
        _add_bias_and_store(out, result, bias, block, token, True, OUT_FEATURES, ACTIVATION)


@kernel(do_not_specialize=("num_tokens",))
def _tensor_core_linear(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor,
    weight_stride: int,
    bias: tl.tensor,
    num_tokens: int,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_K_SLICES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`act_and_mul(x @ weight.T + bias)` on the tensor cores, for up to `BLOCK_M` tokens.

    `x` is `[num_tokens, IN_FEATURES]` and `weight` is `[OUT_FEATURES, IN_FEATURES]`.

    A program takes `BLOCK_N` full rows. So few rows would occupy one warp, so each warp takes one
    of `NUM_K_SLICES` slices of every `BLOCK_K` columns.
    """
    block = tl.program_id(0)
    index = tl.minimum(block * BLOCK_N + tl.arange(0, BLOCK_N), OUT_FEATURES - 1)
    rows = weight + get_weight_rows(index, ACTIVATION, OUT_FEATURES // 2) * weight_stride
    wait_for_pdl(PDL)

    SLICE_SIZE: tl.constexpr = BLOCK_K // NUM_K_SLICES
    lane = (
        tl.arange(0, NUM_K_SLICES)[:, None, None] * SLICE_SIZE
        + tl.arange(0, SLICE_SIZE)[None, None, :]
    )
    token = tl.arange(0, BLOCK_M)[None, :, None]
    x += token.to(tl.int64) * x_stride
    acc = tl.zeros((NUM_K_SLICES, BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, IN_FEATURES, BLOCK_K):
        column = start + lane
        w = load_weights(rows[None, :, None] + column, column < IN_FEATURES)
        inputs = tl.load(x + column, (token < num_tokens) & (column < IN_FEATURES), 0.0)
        acc = matmul(w, tl.permute(inputs, (0, 2, 1)), acc)
    row = tl.arange(0, BLOCK_M)[:, None]
    _add_bias_and_store(
        out, tl.trans(tl.sum(acc, 0)), bias, block, row, row < num_tokens, OUT_FEATURES, ACTIVATION
    )


# The layouts of the layers whose kernels are compiled for every small batch.
_compiled_layouts: set[tuple[Any, ...]] = set()


def norm_linear(
    out: Tensor,
    residual_out: Tensor | None,
    norm_out: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor | None,
    epsilon: float | None,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    constant_weight: bool,
) -> None:
    per_token: Sequence[Any] = out, residual_out, norm_out, x, residual
    parameters: Sequence[Any] = gamma, epsilon, weight, bias, activation, constant_weight
    _launch_for_batch(x.shape[0], *per_token, *parameters)
    if not constant_weight or INTERPRETED:
        return
    # vLLM warms a layer up on one token count, and may then serve it the other kernel's.
    tensors = *per_token, gamma, weight, bias
    layouts = (None if t is None else (t.dtype, t.stride()) for t in tensors)
    if (key := (weight.shape, activation, epsilon, *layouts)) not in _compiled_layouts:
        _compiled_layouts.add(key)
        without_rows: Sequence[Any] = [None if t is None else t[:0] for t in per_token]
        for batch_size in (1, tiling.MIN_TENSOR_CORE_BLOCK_M):
            _launch_for_batch(batch_size, *without_rows, *parameters)


def _launch_for_batch(
    batch_size: int,
    out: Tensor,
    residual_out: Tensor | None,
    norm_out: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor | None,
    epsilon: float | None,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    constant_weight: bool,
) -> None:
    """Launch the kernels that suit `batch_size` tokens. If `x` has no rows, only compile them."""
    num_tokens, in_features = x.shape
    out_features = weight.shape[0]
    constants = {"OUT_FEATURES": out_features, "IN_FEATURES": in_features, "ACTIVATION": activation}
    operands = weight, weight.stride(0), bias, num_tokens
    if tiling.is_gemv(batch_size, weight):
        gemv_config = tiling.get_gemv_config(out_features, in_features)
        writes_norm = residual_out is not None or norm_out is not None
        _norm_linear(
            num_tokens * (cdiv(out_features, gemv_config.BLOCK_N) + writes_norm),
            out,
            residual_out,
            norm_out,
            x,
            x.stride(0),
            residual,
            0 if residual is None else residual.stride(0),
            gamma,
            epsilon or 0.0,
            *operands,
            NORM_BLOCK_K=min(next_power_of_2(in_features), 8 * gemv_config.BLOCK_K),
            HAS_NORM=epsilon is not None,
            launch_pdl=constant_weight,
            **constants,
            **gemv_config.kwargs,
        )
        return
    if epsilon is not None:
        # If fused, the norm of every token would be repeated by every program.
        norm_out = x.new_empty(x.shape) if norm_out is None else norm_out
        rms_norm(
            norm_out,
            None,
            residual_out,
            x,
            residual,
            gamma,
            None,
            epsilon,
            launch_pdl=constant_weight,
        )
        x = norm_out
    config = tiling.get_tensor_core_config(out_features, in_features, batch_size, x.element_size())
    _tensor_core_linear(
        cdiv(out_features, config.BLOCK_N) if num_tokens else 0,
        out,
        x,
        x.stride(0),
        *operands,
        launch_pdl=constant_weight,
        **constants,
        **config.kwargs,
    )
