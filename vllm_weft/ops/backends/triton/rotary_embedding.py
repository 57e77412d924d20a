"""Rotary embedding: the attention prologue's kernel, with no norm and no KV cache."""

from typing import Any

from torch import Tensor

from vllm_weft.ops.backends.triton.attention_prologue import attention_prologue


def rotate(
    query_out: Tensor,
    key_out: Tensor | None,
    query: Tensor,
    key: Tensor | None,
    *rotary_args: Any,
    **options: Any,
) -> None:
    attention_prologue(
        query_out, key_out, query, key, None, None, None, 0.0, 0.0, *rotary_args, **options
    )
