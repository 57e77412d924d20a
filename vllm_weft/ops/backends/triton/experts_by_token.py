"""Expert MLPs for a few tokens: each token reads its own experts, so nothing is sorted."""

import triton.language as tl
from torch import Tensor

from vllm_weft.ops.backends.triton import tiling
from vllm_weft.ops.backends.triton.device_functions import load_f32, load_local_expert
from vllm_weft.ops.backends.triton.launch import cdiv, kernel, next_power_of_2, wait_for_pdl
from vllm_weft.ops.backends.triton.norm_linear import (
    get_weight_rows,
    multiply_rows,
    prefetch_weights,
    store_outputs,
)
from vllm_weft.ops.experts import ExpertsArgs


@kernel(do_not_specialize=("num_pairs",), device_asserts=True)
def _gate_up_by_token(
    intermediate: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    w13: tl.tensor,
    num_pairs: int,
    NUM_EXPERTS: tl.constexpr,
    NUM_LOCAL_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    INTERMEDIATE_SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    UP_FIRST: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`intermediate[pair] = act_and_mul(w13[expert] @ x[token])`, for each (token, expert) pair.

    `x` is `[num_tokens, HIDDEN_SIZE]`, `w13` is
    `[NUM_LOCAL_EXPERTS, 2 * INTERMEDIATE_SIZE, HIDDEN_SIZE]`, and `intermediate` is
    `[num_pairs, INTERMEDIATE_SIZE]`.

    A program takes `BLOCK_N` rows of `w13` for one pair. Consecutive programs take the same rows,
    so tokens that share an expert hit in L2.
    """
    pair, block = tl.program_id(0) % num_pairs, tl.program_id(0) // num_pairs
    index = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :, None]
    wait_for_pdl(PDL)
    expert = load_local_expert(topk_ids + pair, True, expert_map, NUM_EXPERTS, NUM_LOCAL_EXPERTS)
    if expert >= 0:
        row = expert.to(tl.int64) * (2 * INTERMEDIATE_SIZE) + get_weight_rows(
            index, ACTIVATION, INTERLEAVE, UP_FIRST
        )
        rows, row_mask = w13 + row * HIDDEN_SIZE, index < 2 * INTERMEDIATE_SIZE
        prefetched = prefetch_weights(rows, row_mask, HIDDEN_SIZE, BLOCK_K, PREFETCH_BLOCKS)
        x += (pair // TOP_K).to(tl.int64) * x_stride
        acc, _ = multiply_rows(rows, row_mask, prefetched, x, True, HIDDEN_SIZE)
        intermediate += pair.to(tl.int64) * INTERMEDIATE_SIZE
        store_outputs(intermediate, tl.sum(acc, 2), block, True, INTERMEDIATE_SIZE, ACTIVATION)


@kernel(do_not_specialize=("num_tokens",))
def _down_by_token(
    out: tl.tensor,
    intermediate: tl.tensor,
    topk_weights: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    w2: tl.tensor,
    num_tokens: int,
    NUM_EXPERTS: tl.constexpr,
    NUM_LOCAL_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    INTERMEDIATE_SIZE: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`out[token]` is the sum over its pairs of `topk_weight * w2[expert] @ intermediate[pair]`.

    `w2` is `[NUM_LOCAL_EXPERTS, HIDDEN_SIZE, INTERMEDIATE_SIZE]`, and `out` is
    `[num_tokens, HIDDEN_SIZE]`.

    A program takes `BLOCK_N` outputs of one token over all its experts, so it needs no atomics.
    The routing is complete when the gate kernel triggers this one, so weights are prefetched
    while that kernel runs.
    """
    token, block = tl.program_id(0) % num_tokens, tl.program_id(0) // num_tokens
    row = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :, None]
    topk_index = tl.arange(0, PADDED_TOP_K)[:, None, None]
    pair = token * TOP_K + topk_index
    expert = load_local_expert(
        topk_ids + pair, topk_index < TOP_K, expert_map, NUM_EXPERTS, NUM_LOCAL_EXPERTS
    )
    topk_weight = load_f32(topk_weights + pair, expert >= 0)
    rows = w2 + (expert.to(tl.int64) * HIDDEN_SIZE + row) * INTERMEDIATE_SIZE
    row_mask = (expert >= 0) & (row < HIDDEN_SIZE)
    prefetched = prefetch_weights(rows, row_mask, INTERMEDIATE_SIZE, BLOCK_K, PREFETCH_BLOCKS)
    wait_for_pdl(PDL)
    intermediate += pair.to(tl.int64) * INTERMEDIATE_SIZE
    acc, _ = multiply_rows(rows, row_mask, prefetched, intermediate, expert >= 0, INTERMEDIATE_SIZE)
    result = tl.sum(tl.sum(acc * topk_weight, 2), 0)
    store_outputs(
        out + token.to(tl.int64) * HIDDEN_SIZE, result[None, :], block, True, HIDDEN_SIZE, None
    )


def run_experts_by_token(out: Tensor, args: ExpertsArgs, num_experts: int) -> None:
    x, topk_weights, topk_ids, w13, w2, activation, expert_map, interleave_size, up_first = args
    num_tokens, top_k = topk_ids.shape
    num_local_experts, hidden_size, intermediate_size = w2.shape
    sizes = {
        "NUM_EXPERTS": num_experts,
        "NUM_LOCAL_EXPERTS": num_local_experts,
        "TOP_K": top_k,
        "HIDDEN_SIZE": hidden_size,
        "INTERMEDIATE_SIZE": intermediate_size,
    }
    num_pairs = num_tokens * top_k
    intermediate = x.new_empty((num_pairs, intermediate_size))
    config = tiling.get_gate_up_config(hidden_size)
    _gate_up_by_token(
        num_pairs * cdiv(2 * intermediate_size, config.BLOCK_N),
        intermediate,
        x,
        x.stride(0),
        topk_ids,
        expert_map,
        w13,
        num_pairs,
        ACTIVATION=activation,
        INTERLEAVE=interleave_size or intermediate_size,
        UP_FIRST=up_first,
        **sizes,
        **config.kwargs,
    )
    padded_top_k = next_power_of_2(top_k)
    config = tiling.get_down_config(intermediate_size, padded_top_k)
    _down_by_token(
        num_tokens * cdiv(hidden_size, config.BLOCK_N),
        out,
        intermediate,
        topk_weights,
        topk_ids,
        expert_map,
        w2,
        num_tokens,
        PADDED_TOP_K=padded_top_k,
        **sizes,
        **config.kwargs,
    )
