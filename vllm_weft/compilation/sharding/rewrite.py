"""Rewrites the chosen nodes of an ATen graph to run on shards, and gathers for other users."""

import operator
from typing import Any

import torch
from torch import fx

from vllm_weft.compat.fx_functionalization import auto_functionalized
from vllm_weft.compilation import graphs
from vllm_weft.compilation.graphs import get_fake_value
from vllm_weft.compilation.sharding import token_ops
from vllm_weft.compilation.sharding.flow import SINKS, Flow, Role
from vllm_weft.compilation.sharding.plan import get_unsharded_users
from vllm_weft.ops import collectives

aten = torch.ops.aten


class Rewriter:
    """A shard has the unsharded shape, with this rank's token count on the token axis."""

    def __init__(self, graph: fx.Graph, flow: Flow, sharded: set[fx.Node]) -> None:
        self.graph, self.flow, self.sharded = graph, flow, sharded
        self.shards: dict[fx.Node, fx.Node] = {}
        # For each sharded node, the unsharded token count: a node or an integer.
        self.num_tokens: dict[fx.Node, Any] = {}

    def run(self) -> None:
        flow, replaced = self.flow, []
        unsharded_users = {
            node: get_unsharded_users(flow, node, self.sharded) for node in self.sharded
        }
        gathers = {}
        for node, role in flow.roles.items():
            with self.graph.inserting_before(node):
                if node in self.sharded:
                    self.shards[node], self.num_tokens[node] = self._insert_shard(node, role)
                    if unsharded_users[node]:
                        gathers[node] = self._insert_gather(node)
                elif role in SINKS and node.args[0] in self.sharded:
                    graphs.replace_uses(node, self._insert_sink(node, role))
                else:
                    continue
            if role == Role.GATHERED and node.target is aten.slice.Tensor:
                replaced.append(node.all_input_nodes[0])
            replaced.append(node)
        for node, gather in gathers.items():
            node.replace_all_uses_with(gather, lambda user: user not in replaced)
        graphs.erase_unused(replaced)

    def _insert_call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return graphs.insert_call(self.graph, target, *args, **kwargs)

    def _reshape_like(
        self, node: fx.Node, template: fx.Node, keep_leading_dims: bool = True
    ) -> fx.Node:
        """Reshape `node` to the per-token shape of `template`, optionally with its leading ones."""
        x = get_fake_value(template)
        ones = [1] * (token_ops.get_token_axis(x) or 0) * keep_leading_dims
        shape = [*ones, -1, *token_ops.get_per_token_shape(x)]
        current_shape = get_fake_value(node).shape
        pairs = zip(current_shape, shape, strict=False)
        if len(current_shape) == len(shape) and all(
            b == -1 or token_ops.is_statically_equal(a, b) for a, b in pairs
        ):
            return node
        return self._insert_call(aten.reshape.default, node, shape)

    def _get_token_major_shard(self, node: fx.Node) -> fx.Node:
        """The shard of `node` with the token axis as dimension 0, as the collectives require."""
        return self._reshape_like(self.shards[node], node, keep_leading_dims=False)

    def _get_num_tokens(self, node: fx.Node) -> Any:
        num_tokens = get_fake_value(node).shape[0]
        return (
            num_tokens
            if isinstance(num_tokens, int)
            else self._insert_call(aten.sym_size.int, node, 0)
        )

    def _insert_shard(self, node: fx.Node, role: Role) -> tuple[fx.Node, Any]:
        x: Any = node.args[0]
        if role == Role.REDUCED:
            x = self._reshape_like(x, node, keep_leading_dims=False)
            num_tokens = self._get_num_tokens(x)
            shard = self._insert_call(collectives.reduce_scatter_rows, x, self.flow.tp_size)
            return self._reshape_like(shard, node), num_tokens
        if role == Role.GATHERED:
            if node.target is aten.slice.Tensor:
                end = graphs.bind_arguments(aten.slice.Tensor, node.args, node.kwargs)["end"]
                return x.args[0], end
            return x, get_fake_value(node).shape[0]
        if role == Role.UNPACKED:
            num_tokens = self._get_num_tokens(x)
            shard_size = graphs.insert_shard_size(self.graph, num_tokens, self.flow.tp_size)
            return self._insert_call(aten.slice.Tensor, x, 0, 0, shard_size), num_tokens
        per_token = self.flow.per_token[node]
        sharded_operand = next(operand for operand in per_token if operand in self.sharded)
        num_tokens = self.num_tokens[sharded_operand]
        if role == Role.RESHAPE:
            return self._reshape_like(self.shards[sharded_operand], node), num_tokens
        shards = {
            operand: self.shards.get(operand) or self._insert_chunk(operand, sharded_operand)
            for operand in per_token
        }
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: shards.get(arg, arg))
        return self._insert_call(node.target, *args, **kwargs), num_tokens

    def _insert_chunk(self, node: fx.Node, sharded_operand: fx.Node) -> fx.Node:
        flat = self._reshape_like(node, node, keep_leading_dims=False)
        chunk = self._insert_call(
            collectives.maybe_chunk_residual, self._get_token_major_shard(sharded_operand), flat
        )
        return self._reshape_like(chunk, node)

    def _insert_gather(self, node: fx.Node) -> fx.Node:
        gathered = self._insert_call(
            collectives.all_gather_rows, self._get_token_major_shard(node), self.num_tokens[node]
        )
        return self._reshape_like(gathered, node)

    def _insert_sink(self, node: fx.Node, role: Role) -> Any:
        x: Any = node.args[0]
        shard, num_tokens = self.shards[x], self.num_tokens[x]
        if role == Role.PACK:
            return self._insert_call(collectives.pack_shard, shard, num_tokens)
        if role == Role.SHAPE:
            size = get_fake_value(node)
            return size if isinstance(size, int) else num_tokens
        if isinstance(num_tokens, int) and not num_tokens % self.flow.tp_size:
            return shard
        # vLLM's chunk op pads with zeros, and its users may read across tokens.
        cleared = self._insert_call(
            auto_functionalized, collectives.zero_padding_, x=shard, num_tokens=num_tokens
        )
        return self._insert_call(operator.getitem, cleared, 1)
