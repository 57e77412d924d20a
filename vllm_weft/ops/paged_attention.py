"""Attention over a paged KV cache, `[num_blocks, num_kv_heads, block_size, entry_size]`.

A slot's entry holds a key and then its value. In a latent cache, as MLA's is, the entry is the key,
and the value is the key's last elements.

A backend supplies `paged_attention` and `write_kv_cache`, with the ops' arguments. Every tensor may
have any strides except on its last dimension. The backend must report an index outside the cache.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample

_SAMPLE_BLOCK_SIZE = 16
# The reference takes this many queries at a time, which bounds its matrix of scores.
_REFERENCE_QUERIES = 256


def _check_heads(name: str, x: Tensor, kv_cache: Tensor) -> None:
    if x.dim() != 3 or kv_cache.dim() != 4:
        raise ValueError(
            f"{name} has shape {list(x.shape)} and kv_cache {list(kv_cache.shape)}; "
            "expected [num_tokens, num_heads, head_size] and "
            "[num_blocks, num_kv_heads, block_size, entry_size]"
        )
    if x.dtype != kv_cache.dtype:
        raise ValueError(f"{name} is {x.dtype}, but kv_cache is {kv_cache.dtype}")


def _check_write(kv_cache: Tensor, key: Tensor, value: Tensor, slot_mapping: Tensor) -> str | None:
    checks.check_same_device(kv_cache=kv_cache, key=key, value=value, slot_mapping=slot_mapping)
    for name, x in (("key", key), ("value", value)):
        _check_heads(name, x, kv_cache)
        checks.check_shape(name, x, (key.shape[0], kv_cache.shape[1], x.shape[2]))
    checks.check_shape("kv_cache", kv_cache, (*kv_cache.shape[:3], key.shape[2] + value.shape[2]))
    if (
        slot_mapping.dim() != 1
        or slot_mapping.shape[0] > key.shape[0]
        or slot_mapping.dtype != torch.int64
    ):
        raise ValueError(
            f"slot_mapping has shape {list(slot_mapping.shape)} and dtype {slot_mapping.dtype}; "
            f"expected at most {key.shape[0]} int64 values"
        )
    if not slot_mapping.is_contiguous():
        return "slot_mapping is not contiguous"
    return checks.get_unsupported_tensor_reason(kv_cache, key, value)


def _launch_write(kernels: Any, kv_cache: Tensor, key: Tensor, *args: Tensor) -> None:
    if key.numel():
        kernels.write_kv_cache(kv_cache, key, *args)


def _write_sample(head_size: int) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        num_blocks = inputs.num_tokens // _SAMPLE_BLOCK_SIZE + 2
        slots = torch.randperm(num_blocks * _SAMPLE_BLOCK_SIZE, device=inputs.device)
        slot_mapping = slots[: inputs.num_tokens]
        slot_mapping[1::3] = -1
        _, key, value = inputs.randn_per_token(9, 80).chunk(3, 1)
        kv_cache = inputs.randn(num_blocks, 3, _SAMPLE_BLOCK_SIZE, head_size + 80)
        return kv_cache, key[..., :head_size], value, slot_mapping

    return build


@define(
    check=_check_write,
    launch=_launch_write,
    mutates=("kv_cache",),
    samples={"padded slots": _write_sample(80), "keys shorter than values": _write_sample(12)},
)
def write_kv_cache(kv_cache: Tensor, key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
    """Store token `t` in slot `slot_mapping[t]`. A negative or missing slot writes nothing."""
    is_valid, block_size = slot_mapping >= 0, kv_cache.shape[2]
    entries = torch.cat((key, value), -1)[: slot_mapping.shape[0]]
    slots = slot_mapping[is_valid]
    kv_cache[slots // block_size, :, slots % block_size] = entries[is_valid]


def _check_attention(
    out: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    window: int,
    soft_cap: float,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> str | None:
    metadata = {
        "block_table": block_table,
        "query_start_loc": query_start_loc,
        "seq_lens": seq_lens,
    }
    checks.check_same_device(
        query=query, out=out, kv_cache=kv_cache, alibi_slopes=alibi_slopes, sinks=sinks, **metadata
    )
    _check_heads("query", query, kv_cache)
    _check_heads("out", out, kv_cache)
    head_size, value_size, entry_size = query.shape[2], out.shape[2], kv_cache.shape[3]
    checks.check_shape("out", out, (*query.shape[:2], value_size))
    if entry_size != head_size + value_size and not value_size < head_size == entry_size:
        raise ValueError(
            f"kv_cache has shape {list(kv_cache.shape)}; expected entries of {head_size} (query) "
            f"+ {value_size} (out) elements, or latent entries of query's size, which exceeds out's"
        )
    num_heads, num_reqs = query.shape[1], seq_lens.numel()
    checks.check_attention_args(num_heads, kv_cache.shape[1], window)
    checks.check_shape("seq_lens", seq_lens, (num_reqs,))
    checks.check_shape("query_start_loc", query_start_loc, (num_reqs + 1,))
    checks.check_shape(
        "block_table", block_table, (num_reqs, block_table.shape[-1] if block_table.dim() else 1)
    )
    for name, tensor in metadata.items():
        checks.check_dtype(name, tensor, torch.int32)
    for name, per_head in (("alibi_slopes", alibi_slopes), ("sinks", sinks)):
        checks.check_shape(name, per_head, (num_heads,))
        checks.check_dtype(name, per_head, torch.float32)
    if any(tensor.stride(-1) != 1 for tensor in metadata.values()):
        return "the last dimension of block_table, query_start_loc or seq_lens is not contiguous"
    return checks.get_unsupported_tensor_reason(out, query, kv_cache, alibi_slopes, sinks)


def _launch_attention(kernels: Any, out: Tensor, *args: Any) -> None:
    if out.numel():
        kernels.paged_attention(out, *args)


def _attention_sample(
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    *,
    causal: bool = True,
    window: int = 0,
    extras: bool = False,
    latent_size: int = 0,
) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        """Up to two decodes with long contexts, then one chunk of a prefill."""
        num_tokens = inputs.num_tokens
        query_lens = [1] * min(2, num_tokens) + [num_tokens - 2] * (num_tokens > 2)
        seq_lens = [
            query_len + context_len
            for query_len, context_len in zip(query_lens, (600, 0, 37), strict=False)
        ]
        max_num_blocks = max(seq_lens, default=0) // _SAMPLE_BLOCK_SIZE + 1
        num_blocks = max(len(query_lens), 1) * max_num_blocks
        block_table = torch.randperm(num_blocks, device=inputs.device).view(-1, max_num_blocks)
        query = inputs.randn_per_token(num_heads + 2, head_size)[:, :num_heads]
        entry_size = head_size if latent_size else 2 * head_size
        return (
            torch.zeros_like(query[..., : latent_size or head_size]),
            query,
            inputs.randn(num_blocks, num_kv_heads, _SAMPLE_BLOCK_SIZE, entry_size),
            block_table[: len(query_lens)].int(),
            torch.tensor([0, *query_lens], device=inputs.device).cumsum(0).int(),
            torch.tensor(seq_lens, dtype=torch.int32, device=inputs.device),
            head_size**-0.5,
            causal,
            window,
            2.0 if extras else 0.0,
            inputs.norm_weight(num_heads, torch.float32) / 50 if extras else None,
            inputs.norm_weight(num_heads, torch.float32) if extras else None,
        )

    return build


@define(
    check=_check_attention,
    launch=_launch_attention,
    mutates=("out",),
    samples={
        "9/3 heads of 64": _attention_sample(9, 3, 64),
        "20/1 heads of 128": _attention_sample(20, 1, 128),
        "window, heads of 80": _attention_sample(2, 2, 80, window=21),
        "non-causal, window, odd head": _attention_sample(5, 1, 21, causal=False, window=9),
        "non-causal": _attention_sample(4, 2, 32, causal=False),
        "soft cap, slopes, sinks": _attention_sample(6, 2, 64, extras=True),
        "latent, 20 heads of 576": _attention_sample(20, 1, 576, latent_size=512),
        "latent, odd sizes": _attention_sample(3, 1, 53, latent_size=43),
    },
)
def paged_attention(
    out: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    window: int,
    soft_cap: float,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> None:
    """Request `r` has `seq_lens[r]` cached tokens; its queries are the last of them.

    A query attends to keys fewer than `window` positions away (0: all). Scores are scaled, capped
    by `soft_cap * tanh(score / soft_cap)` (0: no cap), and lowered by `alibi_slopes` times the
    distance. A head's sink is one more score, with no value.
    """
    _, num_kv_heads, block_size, entry_size = kv_cache.shape
    starts, lengths = query_start_loc.tolist(), seq_lens.tolist()
    checks.check_sequences(starts, lengths, query.shape[0], block_table.shape[1] * block_size)
    for request, seq_len in enumerate(lengths):
        end = starts[request + 1]
        blocks = kv_cache.index_select(0, block_table[request, : -(-seq_len // block_size)])
        entries = blocks.transpose(0, 1).flatten(1, 2)[:, None, :seq_len].float()
        keys, values = entries[..., : query.shape[2]], entries[..., entry_size - out.shape[2] :]
        positions = torch.arange(seq_len, device=query.device)
        for first in range(starts[request], end, _REFERENCE_QUERIES):
            last = min(first + _REFERENCE_QUERIES, end)
            query_positions = torch.arange(first, last, device=query.device) + seq_len - end
            distance = query_positions[:, None] - positions
            queries = query[first:last].float().transpose(0, 1).unflatten(0, (num_kv_heads, -1))
            scores = (queries @ keys.mT * scale).flatten(0, 1)
            if soft_cap:
                scores = soft_cap * torch.tanh(scores / soft_cap)
            if alibi_slopes is not None:
                scores -= alibi_slopes[:, None, None] * distance.abs()
            if causal:
                scores.masked_fill_(distance < 0, -torch.inf)
            if window:
                scores.masked_fill_(distance.abs() >= window, -torch.inf)
            if sinks is not None:
                scores = torch.cat((scores, sinks[:, None, None].expand(-1, last - first, 1)), -1)
            weights = scores.softmax(-1)[..., :seq_len].unflatten(0, (num_kv_heads, -1))
            out[first:last] = (weights @ values).flatten(0, 1).transpose(0, 1)
