"""Expert MLPs for many tokens: sort by expert, then two grouped matmuls.

A pair is a token and one of its `top_k` experts. Pairs with no local expert form a last bucket.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_weft.ops.backends.triton import tiling
from vllm_weft.ops.backends.triton.device_functions import act_and_mul, load_local_expert, matmul
from vllm_weft.ops.backends.triton.launch import cdiv, kernel, next_power_of_2, wait_for_pdl
from vllm_weft.ops.backends.triton.rms_norm import load_sum
from vllm_weft.ops.experts import ExpertsArgs


@triton.jit
def _load_buckets(
    topk_ids: tl.tensor,
    pair: tl.tensor,
    num_pairs: tl.tensor,
    expert_map: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_LOCAL_EXPERTS: tl.constexpr,
) -> tl.tensor:
    expert = load_local_expert(
        topk_ids + pair, pair < num_pairs, expert_map, NUM_EXPERTS, NUM_LOCAL_EXPERTS
    )
    return tl.where(
        pair < num_pairs, tl.where(expert < 0, NUM_LOCAL_EXPERTS, expert), NUM_LOCAL_EXPERTS + 1
    )


@kernel(do_not_specialize=("num_pairs",), device_asserts=True)
def _sort_pairs(
    sorted_pairs: tl.tensor,
    bucket_ends: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    num_pairs: int,
    NUM_EXPERTS: tl.constexpr,
    NUM_LOCAL_EXPERTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A counting sort of the `num_pairs` entries of `topk_ids` by local expert.

    Writes their indices to `sorted_pairs`, and each bucket's end offset to `bucket_ends`,
    `[NUM_LOCAL_EXPERTS + 1]`.

    A program takes one bucket: it counts the pairs of earlier buckets, then writes its own. Each
    lane owns a contiguous range of the output, so neither loop synchronizes.
    """
    bucket, lane = tl.program_id(0), tl.arange(0, BLOCK_SIZE)
    wait_for_pdl(PDL)
    num_earlier, num_owned = tl.zeros((BLOCK_SIZE,), tl.int32), tl.zeros((BLOCK_SIZE,), tl.int32)
    for start in range(0, num_pairs, BLOCK_SIZE):
        buckets = _load_buckets(
            topk_ids, start + lane, num_pairs, expert_map, NUM_EXPERTS, NUM_LOCAL_EXPERTS
        )
        num_earlier += (buckets < bucket).to(tl.int32)
        num_owned += (buckets == bucket).to(tl.int32)
    first = tl.sum(num_earlier)
    tl.store(bucket_ends + bucket, first + tl.sum(num_owned))
    index = first + tl.cumsum(num_owned) - num_owned
    for start in range(0, num_pairs, BLOCK_SIZE):
        buckets = _load_buckets(
            topk_ids, start + lane, num_pairs, expert_map, NUM_EXPERTS, NUM_LOCAL_EXPERTS
        )
        is_owned = buckets == bucket
        tl.store(sorted_pairs + index, start + lane, is_owned)
        index += is_owned.to(tl.int32)


@triton.jit
def _multiply_tile(
    operands: tl.tuple,
    expert: tl.tensor,
    block: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    NUM_LOCAL_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    UP_FIRST: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Multiply up to `BLOCK_M` sorted pairs, from `first`, by one block of an expert's weight.

    A chunk is `INTERLEAVE` gate rows and as many up rows. A block has `CHUNK_ROWS` of both kinds
    from each of `NUM_CHUNKS` chunks.
    """
    out, x, x_stride, weight, topk_weights, sorted_pairs = operands
    NUM_PROJECTIONS: tl.constexpr = 1 if ACTIVATION is None else 2
    NUM_CHUNKS: tl.constexpr = weight.block_shape[0] // NUM_PROJECTIONS
    CHUNK_ROWS: tl.constexpr = weight.block_shape[1]
    BLOCK_K: tl.constexpr = weight.block_shape[2]
    BLOCKS_PER_CHUNK: tl.constexpr = (INTERLEAVE + CHUNK_ROWS - 1) // CHUNK_ROWS
    BLOCK_N: tl.constexpr = NUM_CHUNKS * NUM_PROJECTIONS * CHUNK_ROWS
    chunk, offset = block // BLOCKS_PER_CHUNK * NUM_CHUNKS, block % BLOCKS_PER_CHUNK * CHUNK_ROWS
    is_valid = first + tl.arange(0, BLOCK_M) < end
    index = tl.minimum(first + tl.arange(0, BLOCK_M), end - 1)
    pair = tl.load(sorted_pairs + index)

    lane = tl.arange(0, BLOCK_K)[None, :]
    x += (index if ACTIVATION is None else pair // TOP_K).to(tl.int64)[:, None] * x_stride + lane
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for column in range(0, tl.where(expert < NUM_LOCAL_EXPERTS, IN_FEATURES, 0), BLOCK_K):
        w = weight.load(
            [(expert * (OUT_FEATURES // INTERLEAVE) + chunk) * NUM_PROJECTIONS, offset, column]
        )
        inputs = (
            tl.load(x + column, column + lane < IN_FEATURES, 0.0)
            if IN_FEATURES % BLOCK_K
            else tl.load(x + column)
        )
        acc = matmul(inputs, tl.trans(tl.reshape(w, (BLOCK_N, BLOCK_K))), acc)

    if ACTIVATION is None:
        result = acc * tl.load(topk_weights + pair, expert < NUM_LOCAL_EXPERTS, other=0.0)[:, None]
    else:
        projections = tl.permute(
            tl.reshape(acc, (BLOCK_M, NUM_CHUNKS, 2, CHUNK_ROWS)), (0, 1, 3, 2)
        )
        gate, up = tl.split(tl.reshape(projections, (BLOCK_M, NUM_CHUNKS * CHUNK_ROWS, 2)))
        if UP_FIRST:
            gate, up = up, gate
        result = act_and_mul(gate, up, ACTIVATION)
    out_row = (pair if ACTIVATION is None else index).to(tl.int64)
    out += out_row[:, None] * OUT_FEATURES + chunk * INTERLEAVE
    channel = offset + tl.arange(0, NUM_CHUNKS * CHUNK_ROWS)[None, :]
    num_channels = INTERLEAVE if NUM_CHUNKS == 1 else OUT_FEATURES - chunk * INTERLEAVE
    tl.store(out + channel, result, is_valid[:, None] & (channel < num_channels))


@kernel()
def _grouped_matmul(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor_descriptor,
    topk_weights: tl.tensor,
    sorted_pairs: tl.tensor,
    bucket_ends: tl.tensor,
    NUM_LOCAL_EXPERTS: tl.constexpr,
    PADDED_NUM_BUCKETS: tl.constexpr,
    TOP_K: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    UP_FIRST: tl.constexpr,
    NUM_N_BLOCKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    HALVE_LAST_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply each pair's input, `[IN_FEATURES]`, by its expert's weight, giving `[OUT_FEATURES]`.

    With an `ACTIVATION`, `weight` is w13: `x` is indexed by token, and `out` in sorted order.
    Without, it is w2: `x` is in sorted order, and `out` is indexed by pair and scaled by
    `topk_weights`.

    A program takes up to `BLOCK_M` pairs of one expert and one of `NUM_N_BLOCKS` weight blocks.
    It finds them from `bucket_ends`, so the host never reads the routing.
    """
    wait_for_pdl(PDL)
    bucket = tl.arange(0, PADDED_NUM_BUCKETS)
    bucket_end = tl.load(bucket_ends + bucket, bucket <= NUM_LOCAL_EXPERTS, other=0)
    bucket_start = tl.load(
        bucket_ends + bucket - 1, (bucket > 0) & (bucket <= NUM_LOCAL_EXPERTS), other=0
    )
    num_m_tiles = tl.cdiv(bucket_end - bucket_start, BLOCK_M)
    is_earlier = tl.cumsum(num_m_tiles) * NUM_N_BLOCKS <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert > (NUM_LOCAL_EXPERTS if ACTIVATION is None else NUM_LOCAL_EXPERTS - 1):
        return
    start = tl.load(bucket_ends + expert - 1, expert > 0, other=0)
    end = tl.load(bucket_ends + expert)
    # Order an expert's tiles in groups of eight along M, which keeps both operands in L2.
    tile_index = tl.program_id(0) - tl.sum(tl.where(is_earlier, num_m_tiles, 0)) * NUM_N_BLOCKS
    group_start, tile_index = tile_index // (8 * NUM_N_BLOCKS) * 8, tile_index % (8 * NUM_N_BLOCKS)
    group_size_m = tl.minimum(tl.cdiv(end - start, BLOCK_M) - group_start, 8)
    first = start + (group_start + tile_index % group_size_m) * BLOCK_M
    block = tile_index // group_size_m
    operands = out, x, x_stride, weight, topk_weights, sorted_pairs
    if HALVE_LAST_TILE and end - first <= BLOCK_M // 2:
        _multiply_tile(
            operands,
            expert,
            block,
            first,
            end,
            NUM_LOCAL_EXPERTS,
            TOP_K,
            OUT_FEATURES,
            IN_FEATURES,
            ACTIVATION,
            INTERLEAVE,
            UP_FIRST,
            BLOCK_M // 2,
        )
    else:
        _multiply_tile(
            operands,
            expert,
            block,
            first,
            end,
            NUM_LOCAL_EXPERTS,
            TOP_K,
            OUT_FEATURES,
            IN_FEATURES,
            ACTIVATION,
            INTERLEAVE,
            UP_FIRST,
            BLOCK_M,
        )


@kernel()
def _sum_partials(
    out: tl.tensor,
    partials: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sum `partials`, `[num_tokens, TOP_K, HIDDEN_SIZE]`, over `TOP_K` in fp32.

    A program takes `BLOCK_SIZE` columns of one token, so that a small batch still uses many SMs.
    """
    NUM_BLOCKS: tl.constexpr = (HIDDEN_SIZE + BLOCK_SIZE - 1) // BLOCK_SIZE
    token = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64)
    column = tl.program_id(0) % NUM_BLOCKS * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    wait_for_pdl(PDL)
    acc = load_sum(
        partials + token * (TOP_K * HIDDEN_SIZE),
        None,
        column,
        column < HIDDEN_SIZE,
        HIDDEN_SIZE,
        TOP_K,
    )
    tl.store(out + token * HIDDEN_SIZE + column, acc, column < HIDDEN_SIZE)


def sum_partials(out: Tensor, partials: Tensor) -> None:
    num_tokens, top_k, hidden_size = partials.shape
    num_programs = num_tokens * cdiv(hidden_size, 1024)
    _sum_partials(
        num_programs, out, partials, HIDDEN_SIZE=hidden_size, TOP_K=top_k, BLOCK_SIZE=1024
    )


def run_experts_by_expert(args: ExpertsArgs, num_experts: int) -> Tensor:
    """Each pair's weighted output, `[num_tokens, top_k, hidden_size]`."""
    num_tokens, top_k = args.topk_ids.shape
    num_local_experts, hidden_size, intermediate_size = args.w2.shape
    num_pairs, num_buckets = num_tokens * top_k, num_local_experts + 1
    sorted_pairs = args.topk_ids.new_empty(num_pairs, dtype=torch.int32)
    bucket_ends = sorted_pairs.new_empty(num_buckets)
    _sort_pairs(
        num_buckets,
        sorted_pairs,
        bucket_ends,
        args.topk_ids,
        args.expert_map,
        num_pairs,
        NUM_EXPERTS=num_experts,
        NUM_LOCAL_EXPERTS=num_local_experts,
        **tiling.get_sort_config().kwargs,
    )

    def launch_matmul(
        out: Tensor, x: Tensor, weight: Tensor, activation: str | None, interleave_size: int
    ) -> None:
        is_gated = activation is not None
        num_projections, in_features, out_features = 2 if is_gated else 1, x.shape[1], out.shape[-1]
        # A block spans several short chunks, if their size divides it.
        is_power_of_2 = interleave_size == next_power_of_2(interleave_size)
        max_channels = out_features if is_power_of_2 else interleave_size
        config = tiling.get_grouped_matmul_config(
            num_projections * max_channels, x.element_size(), is_gated
        )
        num_channels = config.BLOCK_N // num_projections
        spans_chunks = is_gated and max_channels > interleave_size
        num_chunks = cdiv(num_channels, interleave_size) if spans_chunks else 1
        chunk_rows = num_channels // num_chunks
        block_shape = [num_chunks * num_projections, chunk_rows, config.BLOCK_K]
        blocks_per_chunk = cdiv(interleave_size, chunk_rows)
        num_n_blocks = cdiv(out_features // interleave_size, num_chunks) * blocks_per_chunk
        _grouped_matmul(
            min(num_pairs // config.BLOCK_M + num_buckets, num_pairs) * num_n_blocks,
            out,
            x,
            x.stride(0),
            TensorDescriptor.from_tensor(
                weight.view(-1, interleave_size, in_features), block_shape
            ),
            args.topk_weights,
            sorted_pairs,
            bucket_ends,
            NUM_LOCAL_EXPERTS=num_local_experts,
            PADDED_NUM_BUCKETS=next_power_of_2(num_buckets),
            TOP_K=top_k,
            OUT_FEATURES=out_features,
            IN_FEATURES=in_features,
            ACTIVATION=activation,
            INTERLEAVE=interleave_size,
            UP_FIRST=is_gated and args.up_first,
            NUM_N_BLOCKS=num_n_blocks,
            BLOCK_M=config.BLOCK_M,
            HALVE_LAST_TILE=config.HALVE_LAST_TILE,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )

    x = args.x
    # One pair's output can overflow fp16 where the token's sum does not.
    partials_dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
    intermediate = x.new_empty((num_pairs, intermediate_size))
    partials = x.new_empty((num_tokens, top_k, hidden_size), dtype=partials_dtype)
    interleave_size = args.w13_interleave_size or intermediate_size
    launch_matmul(intermediate, x, args.w13, args.activation, interleave_size)
    launch_matmul(partials, intermediate, args.w2, None, hidden_size)
    return partials
