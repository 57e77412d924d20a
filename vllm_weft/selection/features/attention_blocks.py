"""Finds each attention layer's rotary embedding and QK-norm among its sibling modules."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm_weft.selection.feature import LoadedModel


class AttentionBlock(NamedTuple):
    attention: Any
    # Each is None if the model has no such module under vLLM's usual name.
    rotary_emb: Any
    q_norm: Any


def list_attention_blocks(model: LoadedModel) -> Iterator[AttentionBlock]:
    from vllm.model_executor.layers.attention import Attention

    parents = {child: module for module in model.modules for child in module.children()}
    for layer in model.config.compilation_config.static_forward_context.values():
        if isinstance(layer, Attention):
            parent = parents.get(layer)
            yield AttentionBlock(
                layer, *(getattr(parent, n, None) for n in ("rotary_emb", "q_norm"))
            )
