"""Matches the nodes before one attention layer, and replaces them with `weft.layer_prologue`."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from vllm_weft.compat.fx_values import is_erased
from vllm_weft.compilation.fusion import dynamo
from vllm_weft.compilation.fusion.rotary import (
    RotaryInputs,
    RotaryMatch,
    absorb_norm,
    match_rotary,
    skip_layout_ops,
)
from vllm_weft.compilation.graphs import get_fake_mode, get_fake_value

# Inductor fuses these ops with the rotary embedding. Replacing that would add a kernel.
_ELEMENTWISE = ("rms_norm", "layer_norm", "mul", "add", "to", "type_as", "cat", "clamp")
# The maximum number of nodes between a rotated query and its FP8 form.
_MAX_QUANTIZATION_DEPTH = 12


def build_rotary_inputs(rotary_inputs: RotaryInputs) -> tuple[fx.Node, fx.Node]:
    """The positions and `cos_sin_cache`. transformers' cos and sin become a per-token cache."""
    if rotary_inputs.positions is not None:
        return rotary_inputs.positions, rotary_inputs.tables[0]
    graph, cos = rotary_inputs.tables[0].graph, get_fake_value(rotary_inputs.tables[0])
    rotary_dim = cos.shape[-1]
    with graph.inserting_before(max(rotary_inputs.tables).next):
        first_half = (..., slice(rotary_dim // 2))
        halves = [
            dynamo.insert_call(graph, operator.getitem, table, first_half)
            for table in rotary_inputs.tables
        ]
        cache = dynamo.insert_call(
            graph, "view", dynamo.insert_call(graph, torch.cat, halves, -1), -1, rotary_dim
        )
        num_tokens = dynamo.insert_call(graph, torch.ops.aten.sym_size.int, cache, 0)
        positions = dynamo.insert_call(
            graph, torch.arange, num_tokens, device=cos.device, mode=get_fake_mode(cos)
        )
    return positions, cache


class PrologueMatch:
    """One layer's prologue. With KV sharing, `key`, `values` and `cache_update` are None."""

    def __init__(
        self,
        attention: fx.Node,
        layer: Any,
        rotated: fx.Node,
        query: RotaryMatch,
        key: RotaryMatch | None,
    ) -> None:
        self.attention, self.layer, self.query, self.key = attention, layer, query, key
        # The rotated query, which is attention's input before any quantization.
        self.rotated = rotated
        cache_update: Any = attention.kwargs.get("kv_cache_dummy_dep")
        self.cache_update: fx.Node | None = cache_update
        self.values = skip_layout_ops(cache_update.args[1]) if key else None
        self.fused_nodes = {*query.fused_nodes, *(key.fused_nodes if key else ())}
        # The fused op is inserted before the first of these nodes.
        self.consumers = sorted(
            [min(dynamo.get_users(rotated)), *filter(None, [self.cache_update])]
        )

    @classmethod
    def find(cls, attention: fx.Node, layer: Any) -> "PrologueMatch | str":
        """Return the match, or the reason that the layer falls back to vLLM's kernels."""
        head_size, cache_update = layer.head_size, attention.kwargs.get("kv_cache_dummy_dep")
        if cache_update is None and layer.kv_sharing_target_layer_name is None:
            return "the attention backend updates the KV cache itself"
        rotated = _find_rotated_query(attention, head_size)
        query = match_rotary(rotated, head_size)
        key = (
            match_rotary(cache_update.args[0], head_size)
            if isinstance(cache_update, fx.Node)
            else None
        )
        if not query or (
            cache_update is not None and (not key or key.rotary_inputs != query.rotary_inputs)
        ):
            return "no known rotary embedding directly precedes attention"
        normed_query = absorb_norm(query, head_size)
        normed_key = absorb_norm(key, head_size) if key else None
        if normed_key is None or normed_query.norm == normed_key.norm:
            query, key = normed_query, normed_key
        match = cls(attention, layer, rotated, query, key)
        return match._get_unsupported_reason() or match

    def _get_unsupported_reason(self) -> str | None:
        sources = [match.source for match in (self.query, self.key) if match]
        producers = {dynamo.get_call_name(dynamo.skip_reshapes(source)) for source in sources}
        if not self.query.norm and producers.intersection(_ELEMENTWISE):
            return "an op other than a per-head RMSNorm precedes the rotary embedding"
        inputs = [*sources, *filter(None, [self.values])]
        if len({get_fake_value(node).dtype for node in (*inputs, self.rotated)}) != 1:
            return "query, key and value have different dtypes"
        users = {
            user for node in self.fused_nodes - {self.rotated} for user in dynamo.get_users(node)
        }
        if self.key and users - self.fused_nodes - {self.cache_update, self.attention}:
            return "the key or the unrotated query is read elsewhere"
        if max(inputs) > self.consumers[0]:
            return "the query is used before the key and value are computed"
        node = min(self.fused_nodes)
        while node is not self.consumers[-1]:
            if (
                node not in self.fused_nodes
                and dynamo.may_mutate(node)
                and not _is_static_quantization(node)
            ):
                return "a tensor is changed in place between the ops to fuse"
            node = node.next
        return None

    def replace(self, get_rotary_inputs: Callable[[RotaryInputs], tuple[fx.Node, fx.Node]]) -> None:
        attention, layer, rotary_inputs = self.attention, self.layer, self.query.rotary_inputs
        graph = attention.graph
        rotary_args = (
            *get_rotary_inputs(rotary_inputs),
            rotary_inputs.is_neox,
            list(rotary_inputs.sections),
            rotary_inputs.interleaved,
        )
        norm_args = (
            self.query.gamma,
            (self.key or self.query).gamma,
            *(self.query.norm or (0.0, 0.0)),
        )

        def reshape_to_heads(node: Any, num_heads: int) -> fx.Node:
            return dynamo.insert_call(graph, "reshape", node, -1, num_heads, layer.head_size)

        with graph.inserting_before(self.consumers[0]):
            query = reshape_to_heads(self.query.source, layer.num_heads)
            key = reshape_to_heads(self.key.source, layer.num_kv_heads) if self.key else None
            values = reshape_to_heads(self.values, layer.num_kv_heads) if self.key else None
            out = dynamo.insert_call(
                graph, torch.empty_like, query, memory_format=torch.contiguous_format
            )
            arguments = out, query, key, values, *norm_args, *rotary_args, attention.args[4]
            prologue = graph.call_function(torch.ops.weft.layer_prologue.default, arguments)
            prologue.meta["example_value"] = None
            shape = [
                size if isinstance(size, int) else -1 for size in get_fake_value(self.rotated).shape
            ]
            reshaped = dynamo.insert_call(graph, "view", out, shape)

        old_inputs = attention.all_input_nodes
        if dynamo.skip_reshapes(attention.args[0]) is self.rotated:
            attention.update_arg(0, out)
        # Attention reads keys and values from the KV cache, so these arguments are unused.
        attention.update_arg(1, out)
        attention.update_arg(2, out)
        attention.update_kwarg("kv_cache_dummy_dep", None)
        self._erase_dead_nodes(old_inputs)
        for user in list(self.rotated.users):
            if user > reshaped or dynamo.is_reshape(user):
                user.replace_input_with(self.rotated, reshaped)
                _move_after(user, reshaped)
        self._erase_dead_nodes([self.rotated, reshaped])

    def _erase_dead_nodes(self, nodes: list[fx.Node]) -> None:
        """Erase the unused pure `nodes`, and recursively their unused inputs."""
        while nodes:
            node = nodes.pop()
            is_pure = node in self.fused_nodes or not dynamo.may_mutate(node)
            if is_pure and not is_erased(node) and not node.users and node.op.startswith("call"):
                nodes += node.all_input_nodes
                node.graph.erase_node(node)


def _is_static_quantization(node: fx.Node) -> bool:
    return dynamo.is_op(node, "_C::static_scaled_fp8_quant")


def _find_rotated_query(attention: fx.Node, head_size: int) -> Any:
    """The rotary embedding's output among the nearest ancestors of attention's query, or None."""
    frontier: list[Any] = [attention.args[0]]
    for _ in range(
        _MAX_QUANTIZATION_DEPTH if get_fake_value(frontier[0]).element_size() == 1 else 1
    ):
        frontier = [dynamo.skip_reshapes(node) for node in frontier]
        if found := next((node for node in frontier if match_rotary(node, head_size)), None):
            return found
        # vLLM's quantization op mutates its output buffer, so it is a user of that buffer.
        writers = [
            user for node in frontier for user in node.users if _is_static_quantization(user)
        ]
        parents = (parent for node in (*frontier, *writers) for parent in node.all_input_nodes)
        frontier = list(dict.fromkeys(parents))
    return None


def _move_after(node: fx.Node, anchor: fx.Node) -> None:
    if node < anchor:
        anchor.append(node)
        for user in list(node.users):
            _move_after(user, node)
