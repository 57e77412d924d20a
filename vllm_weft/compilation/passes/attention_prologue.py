"""Replaces QK-norm, rotary and the KV-cache write by one op before each attention layer.

This runs before vLLM splits the graph. Where vLLM splits it at the write, as it does by default, it
splits it at the new op too. Otherwise a piecewise CUDA graph replays the op.
"""

import functools
from typing import Any

from torch import fx

from vllm_weft.compat.fx_values import unwrap_script_object
from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.compilation.fusion import dynamo
from vllm_weft.compilation.fusion.prologue_match import PrologueMatch, build_rotary_inputs
from vllm_weft.compilation.graphs import get_fake_value
from vllm_weft.layers.interfaces import PrologueCompatible
from vllm_weft.selection.plan import select_kernels

_KV_CACHE_UPDATE = "vllm::unified_kv_cache_update"
_CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3")


class AttentionPrologue(Pass):
    name = "attention_prologue"
    stage = Stage.WHOLE_GRAPH
    no_match = "the graph has none of vLLM's standard attention layers"

    def tokens(self) -> Tokens | str:
        return select_kernels(self.config).attention_prologue

    def configure(self) -> None:
        self.split_at("weft::layer_prologue", like=_KV_CACHE_UPDATE)

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        from vllm_weft.compat.vllm_layers import resolve_layer_name

        outcome = Outcome()
        layers = self.config.compilation_config.static_forward_context
        table = functools.cache(build_rotary_inputs)
        for node in list(graph.nodes):
            if not dynamo.is_op(node, "vllm::unified_attention_with_output"):
                continue
            layer = layers[resolve_layer_name(unwrap_script_object(get_fake_value(node.args[4])))]
            site = _get_unsupported_reason(layer, self.forced) or PrologueMatch.find(node, layer)
            if isinstance(site, str):
                outcome.leave(site)
                continue
            # The write reads and writes keys that the rotary has just written.
            bytes_saved = (
                2
                * layer.num_kv_heads
                * layer.head_size
                * get_fake_value(site.query.source).element_size()
            )
            launches = bool(site.key) + bool(site.query.norm)
            outcome.fuse(tokens, launches=launches, bytes_per_token=bytes_saved if site.key else 0)
            site.replace(table)
        return outcome


def _get_backend_reason(impl_class: type, forced: bool) -> str | None:
    """Support is by exact class, since a subclass may read the keys that attention is passed."""
    if PrologueCompatible in impl_class.__bases__:
        return None
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    if impl_class is TritonAttentionImpl:
        return None if forced else "it was not measured with the TRITON_ATTN backend"
    if impl_class is not FlashAttentionImpl:
        return f"the cache layout of {impl_class.__name__} is not supported"
    return None


def _get_unsupported_reason(layer: Any, forced: bool) -> str | None:
    if reason := _get_backend_reason(type(layer.impl), forced):
        return reason
    if layer.attn_type != "decoder":
        return "it is not a decoder's self-attention"
    if layer.kv_cache_dtype not in _CACHE_DTYPES:
        return f"no kernel for a {layer.kv_cache_dtype} cache"
    return "head_size_v differs from head_size" if layer.head_size != layer.head_size_v else None
