"""M-RoPE as one op, which the attention prologue can fuse."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from vllm_weft.compat import vllm_layers
from vllm_weft.ops.rotary_embedding import rotated
from vllm_weft.selection.features.attention_prologue import AttentionPrologue
from vllm_weft.selection.plan import KernelPlan


def bind_kernels(modules: Iterable[Any], plan: KernelPlan) -> None:
    """Not by a subclass: vLLM enables its fused attention input by the layer's exact type."""
    for rope in modules if plan.is_enabled(AttentionPrologue.name) else ():
        if (
            type(rope) is MRotaryEmbedding
            and vllm_layers.uses_forward_native(rope)
            and len(rope.mrope_section or ()) == 3
        ):
            vllm_layers.set_forward_method(rope, _apply_mrope)


def _apply_mrope(
    rope: MRotaryEmbedding,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    if key is None or query.shape[0] != positions.shape[-1]:
        return rope.forward_native(positions, query, key, offsets)
    query, key = rotated.overload(
        positions,
        query,
        key,
        rope.head_size,
        vllm_layers.get_cos_sin_cache(rope, query),
        rope.is_neox_style,
        list(rope.mrope_section) if positions.dim() == 2 else None,
        rope.mrope_interleaved,
    )
    return query, key
