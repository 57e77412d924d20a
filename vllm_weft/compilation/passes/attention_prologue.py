"""Replaces QK-norm, rotary and the KV-cache write by one op before each attention layer.

This runs before vLLM splits the graph. Where vLLM splits it at the write, as it does by default, it
splits it at the new op too. Otherwise a piecewise CUDA graph replays the op.
"""

import functools

from torch import fx

from vllm_weft.compat.fx_values import unwrap_script_object
from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.compilation.fusion import dynamo
from vllm_weft.compilation.fusion.prologue_match import PrologueMatch, build_rotary_inputs
from vllm_weft.compilation.graphs import get_fake_value
from vllm_weft.selection.features.attention_prologue import (
    describe_heads,
    get_unsupported_layer_reason,
)

_KV_CACHE_UPDATE = "vllm::unified_kv_cache_update"


class AttentionPrologue(Pass):
    name = "attention_prologue"
    stage = Stage.WHOLE_GRAPH
    no_match = "the graph has none of vLLM's standard attention layers"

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
            supported = get_unsupported_layer_reason(layer) or Tokens()
            selection = self.kernel_plan.select_for_layer(
                self.name, describe_heads(layer), supported
            )
            match = selection if isinstance(selection, str) else PrologueMatch.find(node, layer)
            if isinstance(match, str):
                outcome.leave(match)
                continue
            # The write reads and writes keys that the rotary has just written.
            bytes_saved = (
                2
                * layer.num_kv_heads
                * layer.head_size
                * get_fake_value(match.query.source).element_size()
            )
            launches = bool(match.key) + bool(match.query.norm)
            outcome.fuse(tokens, launches=launches, bytes_per_token=bytes_saved if match.key else 0)
            match.replace(table)
        return outcome
