"""Paged attention for a few tokens, with KV splits so that every SM has work."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_weft.ops.backends.triton import tiling
from vllm_weft.ops.backends.triton.device_functions import matmul
from vllm_weft.ops.backends.triton.launch import cdiv, kernel, next_power_of_2, wait_for_pdl
from vllm_weft.ops.decode_attention import MAX_SEQ_LEN, MAX_TOKENS

_MAX_TOKENS = tl.constexpr(MAX_TOKENS)
_MAX_SEQ_LEN = tl.constexpr(MAX_SEQ_LEN)


@triton.jit
def _plan_kv_splits(
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    num_reqs: tl.tensor,
    WINDOW: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Divide the tokens' keys into at most `NUM_SPLITS` equal splits, so long sequences get more.

    Returns the split size and, for each token, its request, the start and end of the keys that it
    attends to, its number of splits, and the index of its first split.
    """
    token = tl.arange(0, _MAX_TOKENS)
    request = tl.zeros_like(token)
    end = tl.zeros_like(token)
    for index in tl.static_range(_MAX_TOKENS):
        first = tl.load(query_start_loc + index, index < num_reqs, other=0)
        stop = tl.load(query_start_loc + index + 1, index < num_reqs, other=0)
        seq_len = tl.load(seq_lens + index, index < num_reqs, other=0)
        in_request = (first <= token) & (token < stop)
        request = tl.where(in_request, index, request)
        end = tl.where(in_request, tl.maximum(seq_len - (stop - 1 - token), 0), end)
    end = tl.minimum(end, _MAX_SEQ_LEN)  # Still past the block table, but the sums fit int32.
    start = tl.maximum(end - WINDOW, 0) if WINDOW else tl.zeros_like(end)
    # Each token's last split may be short, so try reserving 0 to MAX_TOKENS - 1 splits for those.
    kv_lens = (end - start)[None, :]
    candidate_sizes = (
        tl.maximum(tl.cdiv(tl.sum(end - start), (NUM_SPLITS - token) * BLOCK_N), 1) * BLOCK_N
    )
    is_feasible = tl.sum(tl.cdiv(kv_lens, candidate_sizes[:, None]), 1) <= NUM_SPLITS
    split_size = tl.min(tl.where(is_feasible, candidate_sizes, 2**30))
    num_splits = tl.cdiv(end - start, split_size)
    return split_size, request, start, end, num_splits, tl.cumsum(num_splits) - num_splits


@triton.jit
def _select(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, values, 0))


@kernel(
    do_not_specialize=(
        "num_tokens",
        "num_reqs",
        "block_table_stride",
        "max_num_blocks",
        "num_blocks",
    ),
    device_asserts=True,
)
def _attend_kv_splits(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    query: tl.tensor,
    query_token_stride: int,
    query_head_stride: int,
    num_tokens: int,
    kv_cache: tl.tensor,
    cache_block_stride: int,
    cache_head_stride: int,
    cache_slot_stride: int,
    num_blocks: int,
    block_table: tl.tensor,
    block_table_stride: int,
    max_num_blocks: int,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    num_reqs: int,
    scale: float,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_NEEDS_INT64: tl.constexpr,
    WINDOW: tl.constexpr,
    PREFETCH_METADATA: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attention over each KV split, with an online softmax.

    `query` is `[num_tokens, num_heads, HEAD_SIZE]`, and `kv_cache` is
    `[num_blocks, NUM_KV_HEADS, PAGE_SIZE, 2 * HEAD_SIZE]`. Writes `partial_out`,
    `[num_heads, NUM_SPLITS, HEAD_SIZE]`, and its base-2 log-sum-exp `partial_lse`.

    A program takes one split and the `GROUP_SIZE` query heads of one KV head, so each key is read
    once. Splits are planned on the GPU, so that one CUDA graph serves every sequence length.
    """
    index, kv_head = tl.program_id(0) // NUM_KV_HEADS, tl.program_id(0) % NUM_KV_HEADS
    if not PREFETCH_METADATA:
        wait_for_pdl(PDL)
    split_size, request, start, end, num_splits, first_split = _plan_kv_splits(
        query_start_loc, seq_lens, num_reqs, WINDOW, NUM_SPLITS, BLOCK_N
    )
    is_owned = (first_split <= index) & (index < first_split + num_splits)
    token = _select(tl.arange(0, _MAX_TOKENS), is_owned)
    block_table += _select(request, is_owned).to(tl.int64) * block_table_stride
    first = _select(start + (index - first_split) * split_size, is_owned)
    last = tl.minimum(first + split_size, _select(end, is_owned))
    tl.device_assert(
        last <= max_num_blocks * PAGE_SIZE, "a seq_lens entry is longer than its block table"
    )
    tl.device_assert(token < num_tokens, "query_start_loc has a token outside query")
    last = tl.where(token < num_tokens, tl.minimum(last, max_num_blocks * PAGE_SIZE), 0)
    lane = tl.arange(0, BLOCK_N)
    page = tl.load(block_table + (first + lane) // PAGE_SIZE, first + lane < last, other=0)
    if PREFETCH_METADATA:
        wait_for_pdl(PDL, True)
    if first >= last:
        return

    head_in_group, channel = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    head = kv_head * GROUP_SIZE + head_in_group
    head_mask = (head_in_group < GROUP_SIZE)[:, None] & (channel < HEAD_SIZE)
    query += (
        token.to(tl.int64) * query_token_stride + head.to(tl.int64)[:, None] * query_head_stride
    )
    q = tl.load(query + channel, head_mask, 0.0)
    kv_cache += kv_head.to(tl.int64) * cache_head_stride
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    any_out_of_bounds = tl.zeros((BLOCK_N,), tl.int1)
    for offset in range(first, last, BLOCK_N):
        position = offset + lane
        out_of_bounds = (page < 0) | (page >= num_blocks)
        any_out_of_bounds |= out_of_bounds
        page_offset = (position % PAGE_SIZE).to(tl.int64 if PAGE_NEEDS_INT64 else tl.int32)
        slot = kv_cache + page.to(tl.int64) * cache_block_stride + page_offset * cache_slot_stride
        mask = ((position < last) & ~out_of_bounds)[:, None] & (channel < HEAD_SIZE)
        k = tl.load(slot[:, None] + channel, mask, other=0.0)
        v = tl.load(slot[:, None] + HEAD_SIZE + channel, mask, other=0.0)
        page = tl.load(
            block_table + (position + BLOCK_N) // PAGE_SIZE, position + BLOCK_N < last, other=0
        )
        scores = matmul(q, tl.trans(k), tl.zeros((BLOCK_M, BLOCK_N), tl.float32))
        scores = tl.where(
            position[None, :] < last, scores * (scale * 1.4426950408889634), -float("inf")
        )
        new_row_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale, p = tl.exp2(row_max - new_row_max), tl.exp2(scores - new_row_max[:, None])
        row_max, row_sum = new_row_max, row_sum * rescale + tl.sum(p, 1)
        acc = matmul(p.to(v.dtype), v, acc * rescale[:, None])
    row = head * NUM_SPLITS + index
    tl.store(partial_out + row[:, None] * HEAD_SIZE + channel, acc / row_sum[:, None], head_mask)
    tl.store(partial_lse + row, row_max + tl.log2(row_sum), head_in_group < GROUP_SIZE)
    tl.device_assert(~any_out_of_bounds, "a block_table entry is outside the KV cache")


@kernel(do_not_specialize=("num_reqs",))
def _merge_kv_splits(
    out: tl.tensor,
    out_token_stride: int,
    out_head_stride: int,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    num_reqs: int,
    NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    WINDOW: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    PADDED_NUM_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Average `partial_out` over each token's splits, weighted by `partial_lse`.

    `out` is `[num_tokens, NUM_HEADS, HEAD_SIZE]`; a token with no keys gets zeros. A program takes
    `BLOCK_D` channels of one head, few enough to hold all of its splits in registers.
    """
    NUM_CHANNEL_BLOCKS: tl.constexpr = (HEAD_SIZE + BLOCK_D - 1) // BLOCK_D
    index = tl.program_id(0) // NUM_CHANNEL_BLOCKS
    channel_block = tl.program_id(0) % NUM_CHANNEL_BLOCKS
    token, head = index // NUM_HEADS, index % NUM_HEADS
    _, _, _, _, num_splits, first_split = _plan_kv_splits(
        query_start_loc, seq_lens, num_reqs, WINDOW, NUM_SPLITS, BLOCK_N
    )
    is_owned = tl.arange(0, _MAX_TOKENS) == token
    lane, channel = tl.arange(0, PADDED_NUM_SPLITS), channel_block * BLOCK_D + tl.arange(0, BLOCK_D)
    row = head * NUM_SPLITS + _select(first_split, is_owned) + lane
    is_valid = lane < _select(num_splits, is_owned)
    wait_for_pdl(PDL)
    mask = is_valid[:, None] & (channel < HEAD_SIZE)
    values = tl.load(partial_out + row[:, None] * HEAD_SIZE + channel, mask, other=0.0)
    lse = tl.load(partial_lse + row, is_valid, other=-1e30)
    weights = tl.where(is_valid, tl.exp2(lse - tl.max(lse)), 0.0)
    result = tl.sum(values * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1.0)
    out += token.to(tl.int64) * out_token_stride + head.to(tl.int64) * out_head_stride
    tl.store(out + channel, result, channel < HEAD_SIZE)


def decode_attention(
    out: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int,
    constant_metadata: bool,
) -> None:
    num_tokens, num_heads, head_size = query.shape
    num_blocks, num_kv_heads, page_size, _ = kv_cache.shape
    cache_strides = kv_cache.stride()[:3]
    group_size = num_heads // num_kv_heads
    config = tiling.get_attention_config(num_kv_heads, head_size, query.element_size())
    num_splits = config.NUM_SPLITS
    partial_out = query.new_empty((num_heads, num_splits, head_size), dtype=torch.float32)
    partial_lse = partial_out.new_empty((num_heads, num_splits))
    metadata = query_start_loc, seq_lens, seq_lens.shape[0]
    constants = {"HEAD_SIZE": head_size, "WINDOW": window if window < MAX_SEQ_LEN else 0}
    _attend_kv_splits(
        num_splits * num_kv_heads,
        partial_out,
        partial_lse,
        query,
        *query.stride()[:2],
        num_tokens,
        kv_cache,
        *cache_strides,
        num_blocks,
        block_table,
        block_table.stride(0),
        block_table.shape[1],
        *metadata,
        scale,
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE=group_size,
        BLOCK_M=max(next_power_of_2(group_size), 16),
        BLOCK_D=max(next_power_of_2(head_size), 16),
        PAGE_SIZE=page_size,
        PAGE_NEEDS_INT64=page_size * cache_strides[2] >= 2**31,
        PREFETCH_METADATA=constant_metadata,
        **constants,
        **config.kwargs,
    )
    block_d = min(4096 // next_power_of_2(num_splits), next_power_of_2(head_size))
    _merge_kv_splits(
        num_tokens * num_heads * cdiv(head_size, block_d),
        out,
        *out.stride()[:2],
        partial_out,
        partial_lse,
        *metadata,
        NUM_HEADS=num_heads,
        BLOCK_D=block_d,
        NUM_SPLITS=num_splits,
        PADDED_NUM_SPLITS=next_power_of_2(num_splits),
        BLOCK_N=config.BLOCK_N,
        **constants,
        num_warps=4,
    )
