"""Causal attention of a few tokens over a paged KV cache.

A backend supplies `decode_attention`, with the op's arguments. It must report a block outside the
cache.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample

MAX_TOKENS = 8
MAX_HEAD_SIZE = 256
MAX_GROUP_SIZE = 32
# The lengths of `MAX_TOKENS` sequences must sum within int32.
MAX_SEQ_LEN = 2**27


def get_unsupported_shape_reason(num_heads: int, num_kv_heads: int, head_size: int) -> str | None:
    if head_size > MAX_HEAD_SIZE:
        return f"head_size={head_size} exceeds {MAX_HEAD_SIZE}"
    if num_heads > MAX_GROUP_SIZE * num_kv_heads:
        return f"num_heads={num_heads} exceeds {MAX_GROUP_SIZE} * num_kv_heads={num_kv_heads}"
    return None


def _check(
    out: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int,
    constant_metadata: bool,
) -> str | None:
    metadata = {
        "block_table": block_table,
        "query_start_loc": query_start_loc,
        "seq_lens": seq_lens,
    }
    checks.check_same_device(query=query, out=out, kv_cache=kv_cache, **metadata)
    if (query.dim(), kv_cache.dim(), block_table.dim()) != (3, 4, 2):
        raise ValueError(
            "query, kv_cache and block_table must have 3, 4 and 2 dimensions, "
            f"not {query.dim()}, {kv_cache.dim()} and {block_table.dim()}"
        )
    num_tokens, num_heads, head_size = query.shape
    num_blocks, num_kv_heads, block_size, _ = kv_cache.shape
    num_reqs, max_num_blocks = block_table.shape
    checks.check_shape("out", out, query.shape)
    checks.check_shape("kv_cache", kv_cache, (num_blocks, num_kv_heads, block_size, 2 * head_size))
    checks.check_shape("query_start_loc", query_start_loc, (num_reqs + 1,))
    checks.check_shape("seq_lens", seq_lens, (num_reqs,))
    checks.check_attention_args(num_heads, num_kv_heads, window)
    checks.check_dtype("out", out, query.dtype)
    checks.check_dtype("kv_cache", kv_cache, query.dtype)
    if any(t.dtype != torch.int32 or t.stride(-1) != 1 for t in metadata.values()):
        for name, tensor in metadata.items():
            if tensor.dtype not in checks.INDEX_DTYPES:
                raise ValueError(f"{name} must be int32 or int64, not {tensor.dtype}")
        return "block_table, query_start_loc or seq_lens is not contiguous int32"
    if max(num_tokens, num_reqs) > MAX_TOKENS:
        return f"num_tokens={num_tokens} or num_reqs={num_reqs} exceeds {MAX_TOKENS}"
    if not 0 < max_num_blocks * block_size < MAX_SEQ_LEN:
        return f"block_table is empty, or addresses {MAX_SEQ_LEN} or more tokens"
    reason = get_unsupported_shape_reason(num_heads, num_kv_heads, head_size)
    return reason or checks.get_unsupported_tensor_reason(out, query, kv_cache)


def _launch(kernels: Any, out: Tensor, *args: Any) -> None:
    if out.numel():
        kernels.decode_attention(out, *args)


def _make_sample(
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    max_seq_len: int,
    window: int = 0,
    mixed: bool = False,
) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        # A mixed batch has two tokens per request, and ends in a token and a request of padding.
        stops = (
            [*range(0, inputs.num_tokens - 1, 2), *[max(inputs.num_tokens - 1, 0)] * 2]
            if mixed
            else range(inputs.num_tokens + 1)
        )
        starts = torch.tensor(stops, dtype=torch.int32, device=inputs.device)
        num_reqs, block_size = len(stops) - 1, 16
        max_num_blocks = max_seq_len // block_size + 1
        seq_lens = (
            max_seq_len / 3 ** torch.arange(num_reqs, device=inputs.device).clamp(max=9)
        ).int()
        num_blocks = num_reqs * max_num_blocks + 1
        block_table = (
            torch.randperm(num_blocks, device=inputs.device)[1:]
            .view(num_reqs, max_num_blocks)
            .int()
        )
        return (
            inputs.randn_per_token(num_heads, head_size),
            inputs.randn_per_token(num_heads + 2, head_size)[:, :num_heads],
            inputs.randn(num_blocks, block_size, num_kv_heads, 2 * head_size).transpose(1, 2),
            block_table,
            starts,
            torch.maximum(seq_lens, starts.diff()) * (starts.diff() > 0),
            head_size**-0.5,
            window,
        )

    return build


@define(
    check=_check,
    launch=_launch,
    mutates=("out",),
    max_tokens=MAX_TOKENS,
    samples={
        "8/2 heads of 128": _make_sample(8, 2, 128, 200),
        "long context": _make_sample(3, 1, 64, 5000),
        "window": _make_sample(2, 2, 80, 300, window=70),
        "mixed batch": _make_sample(4, 1, 256, 90, mixed=True),
    },
)
def decode_attention(
    out: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int = 0,
    constant_metadata: bool = False,
) -> None:
    """Request `r` has the tokens in `query_start_loc[r:r + 2]`, the last of its `seq_lens[r]`.

    A token attends to itself and earlier tokens: the last `window` of them, unless 0. Padding
    tokens get zeros. `constant_metadata` promises that no kernel in flight writes `block_table`,
    `query_start_loc` or `seq_lens`, which may then load before those kernels finish.
    """
    starts, lengths, block_size = query_start_loc.tolist(), seq_lens.tolist(), kv_cache.shape[2]
    checks.check_sequences(starts, lengths, query.shape[0], block_table.shape[1] * block_size)
    result = torch.zeros_like(query)
    for request, seq_len in enumerate(lengths):
        first, stop = starts[request : request + 2]
        if first == stop or not seq_len:
            continue
        position = torch.arange(seq_len, device=query.device)
        blocks = kv_cache.index_select(0, block_table[request, : -(-seq_len // block_size)])
        entries = blocks[position // block_size, :, position % block_size]
        key, value = entries.float().transpose(0, 1).chunk(2, -1)
        distance = position[first - stop :, None] - position
        result[first:stop] = functional.scaled_dot_product_attention(
            query[first:stop].float().transpose(0, 1),
            key,
            value,
            (distance >= 0) & (distance < (window or seq_len)),
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)
    out.copy_(result)
