"""All the work between the QKV projection and attention: QK-norm, rotary and the KV cache write.

A backend supplies `attention_prologue`, with the op's arguments; `positions` and `slot_mapping`
reach it as int64. Every tensor may have any strides except on its last dimension. The backend must
report a position or a slot outside its cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.rms_norm import normalize
from vllm_weft.ops.rms_norm_fp8 import FP8, FP8_MAX
from vllm_weft.ops.rotary_embedding import (
    apply_rotary_emb,
    check_rotary_args,
    make_sample_cos_sin_cache,
    make_sample_positions,
)
from vllm_weft.ops.samples import Inputs, Sample


def _check(
    query_out: Tensor,
    key_out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_gamma: Tensor | None,
    key_gamma: Tensor | None,
    gamma_offset: float,
    epsilon: float,
    positions: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    sections: Sequence[int],
    interleaved: bool,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
) -> str | None:
    checks.check_same_device(
        query=query,
        key=key,
        value=value,
        query_out=query_out,
        key_out=key_out,
        query_gamma=query_gamma,
        key_gamma=key_gamma,
        positions=positions,
        cos_sin_cache=cos_sin_cache,
        kv_cache=kv_cache,
        slot_mapping=slot_mapping,
        key_scale=key_scale,
        value_scale=value_scale,
    )
    if query.dim() != 3 or kv_cache.dim() != 4:
        raise ValueError(
            f"query has shape {list(query.shape)} and kv_cache {list(kv_cache.shape)}; "
            "expected [num_tokens, num_heads, head_size] and "
            "[num_blocks, num_kv_heads, block_size, 2 * head_size]"
        )
    num_tokens, num_heads, head_size = query.shape
    num_blocks, num_kv_heads, block_size, _ = kv_cache.shape
    checks.check_shape("query_out", query_out, (num_tokens, num_heads, head_size))
    checks.check_shape("kv_cache", kv_cache, (num_blocks, num_kv_heads, block_size, 2 * head_size))
    for name, tensor in (("key", key), ("key_out", key_out), ("value", value)):
        checks.check_shape(name, tensor, (num_tokens, num_kv_heads, head_size))
    checks.check_shape("query_gamma", query_gamma, (head_size,))
    checks.check_shape("key_gamma", key_gamma, (head_size,))
    check_rotary_args(positions, cos_sin_cache, head_size, sections)
    checks.check_shape("positions", positions, (3, num_tokens) if sections else (num_tokens,))
    if (
        slot_mapping.dim() != 1
        or slot_mapping.shape[0] > num_tokens
        or slot_mapping.dtype not in checks.INDEX_DTYPES
    ):
        raise ValueError(
            f"slot_mapping has shape {list(slot_mapping.shape)} and dtype {slot_mapping.dtype}; "
            f"expected at most {num_tokens} integers, int32 or int64"
        )
    dtype, is_fp8 = query.dtype, kv_cache.dtype == FP8
    for name, tensor in (
        ("key", key),
        ("value", value),
        ("query_out", query_out),
        ("key_out", key_out),
    ):
        checks.check_dtype(name, tensor, dtype)
    if not is_fp8 and kv_cache.dtype != dtype:
        raise ValueError(f"kv_cache must be {dtype} or {FP8}, not {kv_cache.dtype}")
    for name, scale in (("key_scale", key_scale), ("value_scale", value_scale)):
        if (scale is not None) != is_fp8:
            raise ValueError(
                f"a {kv_cache.dtype} kv_cache {'needs' if is_fp8 else 'takes no'} {name}"
            )
        if scale is not None and (
            scale.dtype != torch.float32 or scale.numel() not in (1, num_kv_heads)
        ):
            raise ValueError(
                f"{name} has {scale.numel()} {scale.dtype} values; "
                f"expected 1 or num_kv_heads={num_kv_heads}, in float32"
            )
        if scale is not None and not scale.is_contiguous():
            return f"{name} is not contiguous"
    if is_fp8 and (reason := checks.get_unsupported_fp8_reason(query.device)):
        return reason
    if (query_gamma is None) != (key_gamma is None):
        return "only one of query_gamma and key_gamma is given"
    if kv_cache.stride(3) != 1 or not slot_mapping.is_contiguous():
        return "the last dimension of kv_cache or slot_mapping is not contiguous"
    return checks.get_unsupported_tensor_reason(
        query, key, value, query_out, key_out, query_gamma, key_gamma, cos_sin_cache
    )


def _launch(kernels: Any, *args: Any) -> None:
    *qkv_args, positions, cos_sin, is_neox, sections, interleaved, kv_cache, slots, ks, vs = args
    if positions.numel():
        rotary_args = positions.long(), cos_sin, is_neox, sections, interleaved
        kernels.attention_prologue(*qkv_args, *rotary_args, kv_cache, slots.long(), ks, vs)


def _make_sample(
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    *,
    rotary_dim: int | None = None,
    norm: bool = True,
    offset: float = 0.0,
    is_neox: bool = True,
    sections: Sequence[int] = (),
    interleaved: bool = False,
    head_major: bool = False,
    num_scales: int = 0,
    padded: bool = False,
) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        query, key, value = inputs.randn_per_token(num_heads + 2 * num_kv_heads, head_size).split(
            [num_heads, *[num_kv_heads] * 2], 1
        )
        num_blocks, block_size = inputs.num_tokens // 16 + 3, 16
        cache = inputs.randn(num_blocks, block_size, num_kv_heads, 2 * head_size).to(
            FP8 if num_scales else inputs.dtype
        )
        cache = cache.transpose(1, 2).contiguous() if head_major else cache.transpose(1, 2)
        starts = torch.randperm(num_blocks, device=inputs.device) * block_size
        slot_mapping = (starts[:, None] + torch.arange(block_size, device=inputs.device)).flatten()[
            : inputs.num_tokens
        ]
        if padded:
            slot_mapping[1::3] = -1
            slot_mapping = slot_mapping[:-1]
        return (
            torch.zeros_like(query),
            torch.zeros_like(key) if padded else None,
            query,
            key,
            value,
            *(inputs.norm_weight(head_size) - offset if norm else None for _ in "qk"),
            offset,
            1e-6,
            make_sample_positions(inputs, sections),
            make_sample_cos_sin_cache(inputs, rotary_dim or head_size),
            is_neox,
            list(sections),
            interleaved,
            cache,
            slot_mapping,
            *(
                inputs.norm_weight(num_scales, torch.float32).abs() / 200 if num_scales else None
                for _ in "kv"
            ),
        )

    return build


@define(
    check=_check,
    launch=_launch,
    mutates=("query_out", "key_out", "kv_cache"),
    may_alias={"query_out": "query", "key_out": "key"},
    samples={
        "32/4 heads of 128": _make_sample(32, 4, 128),
        "16/8 heads of 128": _make_sample(16, 8, 128),
        "40/8 heads of 128": _make_sample(40, 8, 128),
        "14/2 heads of 64, no norm": _make_sample(14, 2, 64, norm=False),
        "8/4 heads of 256, offset gain": _make_sample(8, 4, 256, offset=1.0),
        "padded slots, key returned": _make_sample(3, 1, 80, padded=True),
        "adjacent pairs, head-major cache": _make_sample(5, 5, 96, is_neox=False, head_major=True),
        "queries only": _make_sample(4, 0, 64),
        "partial": _make_sample(6, 2, 128, rotary_dim=32, padded=True),
        "partial, adjacent pairs": _make_sample(2, 1, 80, rotary_dim=20, is_neox=False),
        "sections": _make_sample(7, 1, 128, sections=(16, 24, 24), norm=False),
        "interleaved sections": _make_sample(4, 2, 128, sections=(24, 20, 20), interleaved=True),
        "FP8 cache": _make_sample(4, 2, 128, num_scales=1, padded=True),
        "FP8 cache, a scale for each head": _make_sample(6, 3, 64, num_scales=3),
    },
)
def attention_prologue(
    query_out: Tensor,
    key_out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_gamma: Tensor | None,
    key_gamma: Tensor | None,
    gamma_offset: float,
    epsilon: float,
    positions: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    sections: Sequence[int],
    interleaved: bool,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
) -> None:
    """Normalize and rotate each query and key head, and write keys and values to the paged cache.

    Heads are normalized if their gamma is given; `gamma_offset` is added to it, as Gemma does.
    Norm and rotation are in fp32, rounded once.
    Token `t` goes to slot `slot_mapping[t]`: its key, then its value. A negative or missing slot
    writes nothing. An FP8 cache stores `x / scale`, saturated.
    """

    def norm_and_rotate(x: Tensor, gamma: Tensor | None) -> Tensor:
        if gamma is not None:
            x = normalize(x, gamma.float() + gamma_offset, None, epsilon)[0]
        return apply_rotary_emb(x, positions, cos_sin_cache, is_neox, sections, interleaved).to(
            query.dtype
        )

    def to_cache_values(x: Tensor, scale: Tensor | None) -> Tensor:
        if scale is None:
            return x
        return (x.float() / scale.view(-1, 1)).clamp(-FP8_MAX, FP8_MAX)

    query_out.copy_(norm_and_rotate(query, query_gamma))
    key = norm_and_rotate(key, key_gamma)
    if key_out is not None:
        key_out.copy_(key)
    entries = torch.cat((to_cache_values(key, key_scale), to_cache_values(value, value_scale)), -1)[
        : slot_mapping.shape[0]
    ]
    is_valid, block_size = slot_mapping >= 0, kv_cache.shape[2]
    slots = slot_mapping[is_valid]
    kv_cache[slots // block_size, :, slots % block_size] = entries[is_valid].to(kv_cache.dtype)
