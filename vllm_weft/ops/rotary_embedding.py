"""Rotary position embedding: in place, multi-axis (M-RoPE), and out of place.

A backend supplies one function for all three:

    rotate(query_out, key_out, query, key, positions, cos_sin_cache, is_neox, sections, interleaved)

Queries and keys are `[num_tokens, num_heads, head_size]`, with any strides on the first two
dimensions; in place, an output is its input. `key` and `key_out` may be None. `positions` is int64
with any strides: `[num_tokens]` when `sections` is empty, else `[3, num_tokens]`. The backend must
report a position outside `cos_sin_cache`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample

SAMPLE_MAX_POSITION = 4096


def apply_rotary_emb(
    x: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    sections: Sequence[int],
    interleaved: bool,
) -> Tensor:
    """`x`, shaped `[num_tokens, num_heads, head_size]`, rotated in fp32 and rounded once."""
    rotary_dim = cos_sin_cache.shape[1]
    cos_sin = cos_sin_cache.index_select(0, positions.flatten()).float()
    if sections:
        axes = _get_pair_axes(sections, interleaved, x.device).repeat(2)
        per_axis = cos_sin.view(3, x.shape[0], rotary_dim)
        cos_sin = per_axis.gather(0, axes.expand(1, x.shape[0], rotary_dim))[0]
    cos, sin = cos_sin[:, None].chunk(2, -1)
    rotary = x[..., :rotary_dim].float()
    first, second = rotary.chunk(2, -1) if is_neox else (rotary[..., ::2], rotary[..., 1::2])
    pair = (first * cos - second * sin, second * cos + first * sin)
    rotary = torch.cat(pair, -1) if is_neox else torch.stack(pair, -1).flatten(-2)
    return torch.cat((rotary.to(x.dtype), x[..., rotary_dim:]), -1).contiguous()


def _get_pair_axes(sections: Sequence[int], interleaved: bool, device: torch.device) -> Tensor:
    """Which of time, height and width rotates each channel pair."""
    pair = torch.arange(sum(sections), device=device)
    if not interleaved:
        return (pair >= sections[0]).long() + (pair >= sections[0] + sections[1]).long()
    axis = pair % 3
    return axis * (pair < 3 * torch.where(axis == 1, sections[1], sections[2]))


def check_rotary_args(
    positions: Tensor, cos_sin_cache: Tensor, head_size: int, sections: Sequence[int]
) -> int:
    """Raise unless the positions and the cache are consistent; return the token count."""
    if positions.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"positions must be int64 or int32, not {positions.dtype}")
    shape = cos_sin_cache.shape
    if len(shape) != 2 or shape[1] % 2 or not 0 < shape[1] <= head_size:
        raise ValueError(
            f"cos_sin_cache has shape {list(shape)}; expected [max_position, rotary_dim], "
            f"with an even rotary_dim of at most head_size={head_size}"
        )
    if not sections:
        return positions.numel()
    if len(sections) != 3 or min(sections) < 0 or 2 * sum(sections) != shape[1]:
        raise ValueError(
            f"sections is {list(sections)}; expected three that sum to {shape[1] // 2}"
        )
    checks.check_shape("positions", positions, (3, positions.shape[-1] if positions.dim() else 1))
    return positions.shape[1]


def _check(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    sections: Sequence[int] = (),
    interleaved: bool = False,
) -> str | None:
    checks.check_same_device(query=query, key=key, positions=positions, cos_sin_cache=cos_sin_cache)
    check_rotary_args(positions, cos_sin_cache, head_size, sections)
    token_shape = positions.shape[1:] if sections else positions.shape
    for name, x in (("query", query), ("key", key)):
        if x is None:
            continue
        head_shape = x.shape[len(token_shape) :]
        is_flat = len(head_shape) == 1 and head_shape[0] % head_size == 0
        if x.shape[: len(token_shape)] != token_shape or not (
            is_flat or head_shape[1:] == (head_size,)
        ):
            raise ValueError(
                f"{name} has shape {list(x.shape)}; expected {list(token_shape)} as in positions, "
                f"then heads of {head_size} in one or two dimensions"
            )
    if len(token_shape) != 1:
        return f"positions has {len(token_shape)} token dimensions; expected 1"
    if not query.shape[1]:
        return "query has no heads"
    if key is not None and key.dtype != query.dtype:
        return f"query is {query.dtype}, but key is {key.dtype}"
    return checks.get_unsupported_tensor_reason(query, key, cos_sin_cache)


def _launch(
    kernels: Any,
    query_out: Tensor,
    key_out: Tensor | None,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    sections: Sequence[int] = (),
    interleaved: bool = False,
) -> None:
    def view_as_heads(x: Tensor | None) -> Tensor | None:
        if x is None or x.dim() != 2:
            return x
        return x.view(x.shape[0], x.shape[1] // head_size, head_size)

    if not positions.numel():
        return
    inputs = view_as_heads(query), view_as_heads(key)
    outputs = inputs if query_out is query else (view_as_heads(query_out), view_as_heads(key_out))
    kernels.rotate(
        *outputs, *inputs, positions.long(), cos_sin_cache, is_neox, sections or (), interleaved
    )


def _launch_in_place(
    kernels: Any, positions: Tensor, query: Tensor, key: Tensor | None, *args: Any
) -> None:
    _launch(kernels, query, key, positions, query, key, *args)


def _launch_out_of_place(
    kernels: Any, positions: Tensor, query: Tensor, key: Tensor | None, *args: Any
) -> list[Tensor]:
    query_out = query.new_empty(query.shape)
    key_out = None if key is None else key.new_empty(key.shape)
    _launch(kernels, query_out, key_out, positions, query, key, *args)
    return [query_out] if key_out is None else [query_out, key_out]


def make_sample_cos_sin_cache(
    inputs: Inputs, rotary_dim: int, dtype: torch.dtype | None = None
) -> Tensor:
    angles = inputs.randn(SAMPLE_MAX_POSITION, rotary_dim // 2, scale=3, dtype=torch.float32)
    return torch.cat((angles.cos(), angles.sin()), -1).to(dtype or inputs.dtype)


def make_sample_positions(inputs: Inputs, sections: Sequence[int] = ()) -> Tensor:
    """Consecutive positions, as in a prefill; M-RoPE's are strided, as vLLM's are."""
    starts = inputs.randint(SAMPLE_MAX_POSITION, 3, 1)
    positions = (
        starts + torch.arange(inputs.num_tokens + 1, device=inputs.device)
    ) % SAMPLE_MAX_POSITION
    return positions[:, :-1] if sections else positions[0, :-1]


def _make_sample(
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    rotary_dim: int,
    is_neox: bool = True,
    sections: Sequence[int] = (),
    interleaved: bool = False,
    cache_dtype: torch.dtype | None = None,
) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        sizes = [num_heads * head_size, num_kv_heads * head_size, num_kv_heads * head_size]
        query, key, _ = inputs.randn_per_token(sum(sizes)).split(sizes, -1)
        return (
            make_sample_positions(inputs, sections),
            query,
            key if num_kv_heads else None,
            head_size,
            make_sample_cos_sin_cache(inputs, rotary_dim, cache_dtype),
            is_neox,
            *((list(sections), interleaved) if sections else ()),
        )

    return build


_SAMPLES = {
    "32/4 heads of 128": _make_sample(32, 4, 128, 128),
    "14/2 heads of 64": _make_sample(14, 2, 64, 64),
    "adjacent pairs": _make_sample(5, 5, 96, 96, is_neox=False),
    "partial": _make_sample(6, 3, 128, 64),
    "partial, adjacent pairs": _make_sample(3, 1, 80, 20, is_neox=False),
    "no key": _make_sample(7, 0, 256, 256),
    "fp32 cache": _make_sample(4, 2, 80, 80, cache_dtype=torch.float32),
}
_MULTI_AXIS_SAMPLES = {
    "sections": _make_sample(28, 4, 128, 128, True, (16, 24, 24)),
    "interleaved sections": _make_sample(4, 2, 128, 128, True, (24, 20, 20), True),
    "sections, adjacent pairs": _make_sample(4, 2, 128, 128, False, (16, 24, 24)),
    "interleaved sections, adjacent pairs": _make_sample(4, 2, 128, 128, False, (16, 24, 24), True),
    "partial sections": _make_sample(4, 1, 256, 64, True, (11, 11, 10), True),
}


@define(check=_check, launch=_launch_out_of_place, samples=_SAMPLES | _MULTI_AXIS_SAMPLES)
def rotated(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    sections: Sequence[int] | None = None,
    interleaved: bool = False,
) -> list[Tensor]:
    """A rotated copy of `query`, and one of `key` if given. `sections` selects M-RoPE."""
    num_tokens = positions.shape[1] if sections else positions.numel()
    return [
        apply_rotary_emb(
            x.reshape(num_tokens, x.numel() // max(num_tokens * head_size, 1), head_size),
            positions,
            cos_sin_cache,
            is_neox,
            sections or (),
            interleaved,
        ).view(x.shape)
        for x in (query, key)
        if x is not None
    ]


def _rotate_in_place(positions: Tensor, query: Tensor, key: Tensor | None, *args: Any) -> None:
    for x, result in zip(
        (query, key), rotated.reference(positions, query, key, *args), strict=False
    ):
        assert x is not None
        x.copy_(result)


@define(check=_check, launch=_launch_in_place, samples=_SAMPLES, mutates=("query", "key"))
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    """Rotate the first `cos_sin_cache.shape[1]` channels of every head, in place."""
    _rotate_in_place(positions, query, key, head_size, cos_sin_cache, is_neox)


@define(
    check=_check, launch=_launch_in_place, samples=_MULTI_AXIS_SAMPLES, mutates=("query", "key")
)
def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    sections: Sequence[int],
    interleaved: bool,
) -> None:
    """As `rotary_embedding`, with `sections` channel pairs for each of three position axes."""
    _rotate_in_place(
        positions, query, key, head_size, cos_sin_cache, is_neox, sections, interleaved
    )
