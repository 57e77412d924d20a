"""QK-norm, rotary and the paged KV write, in one pass over the QKV buffer."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from vllm_weft.ops.backends.triton import tiling
from vllm_weft.ops.backends.triton.config import RotaryConfig
from vllm_weft.ops.backends.triton.device_functions import clamp_to_fp8, load_f32
from vllm_weft.ops.backends.triton.launch import cdiv, kernel, next_power_of_2, wait_for_pdl

# A head is held as three tiles: the first and second channel of each rotary pair, and the tail
# that does not rotate. `SHAPE` is (head_size, num_pairs, padded num_pairs, padded tail, is_neox).


@triton.jit
def _load_head(start: tl.tensor, is_valid: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    start, is_valid = start[:, None], is_valid[:, None]
    pair = tl.arange(0, SHAPE[2])[None, :]
    if SHAPE[4]:
        first = load_f32(start + pair, is_valid & (pair < SHAPE[1]))
        second = load_f32(start + SHAPE[1] + pair, is_valid & (pair < SHAPE[1]))
    else:
        channel = tl.arange(0, 2 * SHAPE[2])[None, :]
        pairs = load_f32(start + channel, is_valid & (channel < 2 * SHAPE[1]))
        first, second = tl.split(tl.reshape(pairs, (is_valid.shape[0], SHAPE[2], 2)))
    if SHAPE[3]:
        tail_channel = 2 * SHAPE[1] + tl.arange(0, SHAPE[3])[None, :]
        tail = load_f32(start + tail_channel, is_valid & (tail_channel < SHAPE[0]))
    else:
        tail = tl.zeros((is_valid.shape[0], 1), tl.float32)
    return first, second, tail


@triton.jit
def _store_head(start: tl.tensor, head: tl.tuple, is_valid: tl.tensor, SHAPE: tl.constexpr) -> None:
    start, is_valid = start[:, None], is_valid[:, None]
    pair = tl.arange(0, SHAPE[2])[None, :]
    if SHAPE[4]:
        tl.store(start + pair, head[0], is_valid & (pair < SHAPE[1]))
        tl.store(start + SHAPE[1] + pair, head[1], is_valid & (pair < SHAPE[1]))
    else:
        channel = tl.arange(0, 2 * SHAPE[2])[None, :]
        tl.store(
            start + channel, tl.interleave(head[0], head[1]), is_valid & (channel < 2 * SHAPE[1])
        )
    if SHAPE[3]:
        tail_channel = 2 * SHAPE[1] + tl.arange(0, SHAPE[3])[None, :]
        tl.store(start + tail_channel, head[2], is_valid & (tail_channel < SHAPE[0]))


@triton.jit
def _load_cos_sin(
    rotary_args: tl.tuple,
    token: tl.tensor,
    is_valid: tl.tensor,
    SHAPE: tl.constexpr,
    MROPE: tl.constexpr,
) -> tl.tuple:
    """Each pair's cosine and sine, and whether the token's positions are inside the cache.

    `MROPE` is empty, or M-RoPE's three sections and whether they interleave.
    """
    positions, position_stride, axis_stride, cos_sin_cache, cos_sin_stride, max_position = (
        rotary_args
    )
    pair = tl.arange(0, SHAPE[2])[None, :]
    # One-dimensional, like `token`: as a column it would load once for each pair.
    in_bounds = is_valid
    for axis in tl.static_range(3 if len(MROPE) else 1):
        position = tl.load(positions + token * position_stride, is_valid, other=0)
        positions += axis_stride
        in_bounds &= (position >= 0) & (position < max_position)
        address = cos_sin_cache + position[:, None] * cos_sin_stride + pair
        mask = in_bounds[:, None] & (pair < SHAPE[1])
        axis_cos, axis_sin = load_f32(address, mask), load_f32(address + SHAPE[1], mask)
        if axis == 0:
            cos, sin = axis_cos, axis_sin
        else:
            if MROPE[3]:
                uses_axis = (pair % 3 == axis) & (pair < 3 * MROPE[axis])
            else:
                uses_axis = pair >= MROPE[0] + (axis - 1) * MROPE[1]
            cos, sin = tl.where(uses_axis, axis_cos, cos), tl.where(uses_axis, axis_sin, sin)
    return cos, sin, in_bounds


@triton.jit
def _norm_and_rotate(
    x: tl.tensor,
    gamma: tl.tensor,
    epsilon: tl.tensor,
    rotary_args: tl.tuple,
    token: tl.tensor,
    is_valid: tl.tensor,
    GAMMA_OFFSET: tl.constexpr,
    SHAPE: tl.constexpr,
    MROPE: tl.constexpr,
) -> tl.tuple:
    """The heads that start at `x`, normalized if there is a `gamma`, and rotated."""
    first, second, tail = _load_head(x, is_valid, SHAPE)
    if gamma is not None:
        # Loaded for every head, so that warps do not have to exchange it.
        weight = _load_head(gamma + tl.zeros(is_valid.shape, tl.int32), is_valid, SHAPE)
        if GAMMA_OFFSET != 0:
            weight = weight[0] + GAMMA_OFFSET, weight[1] + GAMMA_OFFSET, weight[2] + GAMMA_OFFSET
    cos, sin, in_bounds = _load_cos_sin(rotary_args, token, is_valid, SHAPE, MROPE)
    if gamma is not None:
        tl.debug_barrier()  # Or the assembler moves loads below the reduction, to save registers.
        squares = tl.sum(first * first + second * second, 1) + tl.sum(tail * tail, 1)
        rstd = tl.rsqrt(squares / SHAPE[0] + epsilon)[:, None]
        first = first * rstd * weight[0]
        second = second * rstd * weight[1]
        tail = tail * rstd * weight[2]
    return (first * cos - second * sin, second * cos + first * sin, tail), in_bounds


@triton.jit
def _get_tokens_and_heads(
    block: tl.tensor, num_tokens: tl.tensor, NUM_HEADS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """The token and head of each of a block's rows, and whether it exists."""
    row = block * BLOCK_M + tl.arange(0, BLOCK_M)
    return (
        (row // NUM_HEADS).to(tl.int64),
        (row % NUM_HEADS).to(tl.int64),
        row // NUM_HEADS < num_tokens,
    )


@triton.jit
def _load_inverse_scale(
    scale: tl.tensor, head: tl.tensor, is_valid: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return 1.0 / tl.load(scale + head * stride, is_valid, other=1.0)[:, None]


@kernel(
    do_not_specialize=(
        "num_tokens",
        "axis_stride",
        "max_position",
        "num_mapped_tokens",
        "num_slots",
    ),
    device_asserts=True,
)
def _attention_prologue(
    query_out: tl.tensor,
    query_out_token_stride: int,
    query_out_head_stride: int,
    key_out: tl.tensor,
    key_out_token_stride: int,
    key_out_head_stride: int,
    query: tl.tensor,
    query_token_stride: int,
    query_head_stride: int,
    key: tl.tensor,
    key_token_stride: int,
    key_head_stride: int,
    value: tl.tensor,
    value_token_stride: int,
    value_head_stride: int,
    query_gamma: tl.tensor,
    key_gamma: tl.tensor,
    epsilon: float,
    positions: tl.tensor,
    position_stride: int,
    axis_stride: int,
    cos_sin_cache: tl.tensor,
    cos_sin_stride: int,
    max_position: int,
    kv_cache: tl.tensor,
    cache_block_stride: int,
    cache_head_stride: int,
    cache_slot_stride: int,
    slot_mapping: tl.tensor,
    num_mapped_tokens: int,
    num_slots: int,
    key_scale: tl.tensor,
    key_scale_stride: int,
    value_scale: tl.tensor,
    value_scale_stride: int,
    num_tokens: int,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    GAMMA_OFFSET: tl.constexpr,
    SHAPE: tl.constexpr,
    MROPE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """QK-norm, rotary and the KV cache write. See the op's reference.

    `query` is `[num_tokens, NUM_HEADS, head_size]`; `key` and `value` have `NUM_KV_HEADS` heads.
    `kv_cache` is `[num_blocks, NUM_KV_HEADS, PAGE_SIZE, 2 * head_size]`.

    A program takes `BLOCK_M` query heads, or `BLOCK_M` key heads with their values. Heads are
    numbered across all tokens, so tiles are full for any head count. One configuration serves
    every token count, so nothing compiles after the first call.
    """
    rotary_args = (
        positions,
        position_stride,
        axis_stride,
        cos_sin_cache,
        cos_sin_stride,
        max_position,
    )
    block, num_key_blocks = tl.program_id(0), tl.cdiv(num_tokens * NUM_KV_HEADS, BLOCK_M)
    wait_for_pdl(PDL)
    if block >= num_key_blocks:
        token, head, is_valid = _get_tokens_and_heads(
            block - num_key_blocks, num_tokens, NUM_HEADS, BLOCK_M
        )
        source = query + token * query_token_stride + head * query_head_stride
        x, in_bounds = _norm_and_rotate(
            source, query_gamma, epsilon, rotary_args, token, is_valid, GAMMA_OFFSET, SHAPE, MROPE
        )
        query_target = query_out + token * query_out_token_stride + head * query_out_head_stride
        _store_head(query_target, x, is_valid, SHAPE)
        tl.device_assert(in_bounds == is_valid, "a position is outside cos_sin_cache")
    elif key is not None:
        token, head, is_valid = _get_tokens_and_heads(block, num_tokens, NUM_KV_HEADS, BLOCK_M)
        if kv_cache is not None:
            slot = tl.load(slot_mapping + token, token < num_mapped_tokens, other=-1)
            channel = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
            values = value + token * value_token_stride + head * value_head_stride
            v = tl.load(values[:, None] + channel, is_valid[:, None] & (channel < SHAPE[0]))
        source = key + token * key_token_stride + head * key_head_stride
        x, in_bounds = _norm_and_rotate(
            source, key_gamma, epsilon, rotary_args, token, is_valid, GAMMA_OFFSET, SHAPE, MROPE
        )
        if key_out is not None:
            key_target = key_out + token * key_out_token_stride + head * key_out_head_stride
            _store_head(key_target, x, is_valid, SHAPE)
        if kv_cache is not None:
            k = x
            if key_scale is not None:
                inverse_scale = _load_inverse_scale(key_scale, head, is_valid, key_scale_stride)
                k = (
                    clamp_to_fp8(x[0] * inverse_scale),
                    clamp_to_fp8(x[1] * inverse_scale),
                    clamp_to_fp8(x[2] * inverse_scale),
                )
                v = clamp_to_fp8(
                    v.to(tl.float32)
                    * _load_inverse_scale(value_scale, head, is_valid, value_scale_stride)
                )
            is_valid &= (slot >= 0) & (slot < num_slots)
            target = (
                kv_cache
                + slot // PAGE_SIZE * cache_block_stride
                + slot % PAGE_SIZE * cache_slot_stride
                + head * cache_head_stride
            )
            _store_head(target, k, is_valid, SHAPE)
            tl.store(
                target[:, None] + SHAPE[0] + channel, v, is_valid[:, None] & (channel < SHAPE[0])
            )
            tl.device_assert(slot < num_slots, "a slot is outside the KV cache")


def _append_strides(x: Tensor | None, num_strides: int = 2) -> tuple[Tensor | int | None, ...]:
    return (None, *(0,) * num_strides) if x is None else (x, *x.stride()[:num_strides])


def attention_prologue(
    query_out: Tensor,
    key_out: Tensor | None,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    query_gamma: Tensor | None,
    key_gamma: Tensor | None,
    gamma_offset: float,
    epsilon: float,
    positions: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    sections: Sequence[int],
    interleaved: bool,
    kv_cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    config: RotaryConfig | None = None,
) -> None:
    num_tokens, num_heads, head_size = query.shape
    num_kv_heads = 0 if key is None else key.shape[1]
    key = key if num_kv_heads else None
    max_position, rotary_dim = cos_sin_cache.shape
    num_blocks, _, page_size, _ = (0, 0, 0, 0) if kv_cache is None else kv_cache.shape
    skips_tail = rotary_dim == head_size or (
        query_out is query and query_gamma is None and not page_size
    )
    padded_tail_size = 0 if skips_tail else next_power_of_2(head_size - rotary_dim)
    config = config or tiling.get_rotary_config(head_size)
    _attention_prologue(
        cdiv(num_tokens * num_heads, config.BLOCK_M)
        + cdiv(num_tokens * num_kv_heads, config.BLOCK_M),
        *_append_strides(query_out),
        *_append_strides(key_out),
        *_append_strides(query),
        *_append_strides(key),
        *_append_strides(value),
        query_gamma,
        key_gamma,
        epsilon,
        positions,
        positions.stride(-1),
        positions.stride(0),
        *_append_strides(cos_sin_cache, 1),
        max_position,
        *_append_strides(kv_cache, 3),
        slot_mapping,
        0 if slot_mapping is None else slot_mapping.shape[0],
        num_blocks * page_size,
        key_scale,
        0 if key_scale is None or key_scale.numel() == 1 else 1,
        value_scale,
        0 if value_scale is None or value_scale.numel() == 1 else 1,
        num_tokens,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        PAGE_SIZE=page_size,
        GAMMA_OFFSET=gamma_offset,
        SHAPE=(
            head_size,
            rotary_dim // 2,
            next_power_of_2(rotary_dim // 2),
            padded_tail_size,
            is_neox,
        ),
        MROPE=(*sections, interleaved) if sections else (),
        PADDED_HEAD_SIZE=next_power_of_2(head_size),
        **config.kwargs,
    )
