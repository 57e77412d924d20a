"""M-RoPE as one op, which the attention prologue can fuse."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from vllm_weft.compat import vllm_layers
from vllm_weft.layers.registry import replace_layer
from vllm_weft.ops.rotary_embedding import rotated
from vllm_weft.report.records import Tokens
from vllm_weft.selection.plan import select_kernels


class WeftMRotaryEmbedding(MRotaryEmbedding):
    """Builds vLLM's own class, with M-RoPE as one op if `attention_prologue` is enabled.

    vLLM enables its fused attention input by `type(rope) is MRotaryEmbedding`, so no instance of
    this subclass may remain.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__class__ = MRotaryEmbedding
        MRotaryEmbedding.__init__(self, *args, **kwargs)
        if (
            vllm_layers.uses_forward_native(self)
            and len(self.mrope_section or ()) == 3
            and isinstance(select_kernels(get_current_vllm_config()).attention_prologue, Tokens)
        ):
            vllm_layers.set_forward_method(self, _apply_mrope)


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


def register_layers() -> None:
    replace_layer(MRotaryEmbedding, WeftMRotaryEmbedding)
