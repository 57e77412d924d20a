"""Replaces the planned nodes with one copy for each chunk, in the scheduled order.

Inductor orders nodes by their data dependencies alone. So each start, wait and chunk copy takes
the previous start or wait as an operand. That keeps the overlap, and gives every rank one order
of collectives.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from vllm_weft.compilation import graphs
from vllm_weft.compilation.graphs import get_fake_value
from vllm_weft.compilation.memory.aliases import get_view_base
from vllm_weft.compilation.overlap import rules
from vllm_weft.compilation.overlap.plan import Plan
from vllm_weft.compilation.overlap.rules import Kind
from vllm_weft.compilation.overlap.schedule import Task, schedule_graph
from vllm_weft.compilation.sharding import token_ops
from vllm_weft.ops.async_collectives import start_collective, wait_collective
from vllm_weft.ops.token_chunks import merge_chunks, take_chunk

aten = torch.ops.aten


class ChunkRewriter:
    """Appends the schedule's nodes to the graph, and then erases the chunked originals."""

    def __init__(self, graph: fx.Graph, plan: Plan, tp_size: int, num_chunks: int) -> None:
        self.graph, self.plan, self.tp_size, self.num_chunks = graph, plan, tp_size, num_chunks
        self.output = graph.output_node()
        # By original node and chunk index: its value, or the start of its collective.
        self.chunks: dict[tuple[fx.Node, int], fx.Node] = {}
        self.in_flight: dict[tuple[fx.Node, int], fx.Node] = {}
        # For a chunked node that an unchunked one reads, the value for all tokens.
        self.merged: dict[fx.Node, fx.Node] = {}
        # The nodes that the next start, wait or chunk copy must follow.
        self.after: list[fx.Node] = []

    def run(self) -> None:
        self._replace_size_queries()
        for step in list(schedule_graph(self.graph, self.plan, self.num_chunks)):
            if isinstance(step, fx.Node):
                step.args, step.kwargs = fx.map_arg((step.args, step.kwargs), self._get_merged)
                if step is not self.output:
                    self.output.prepend(step)
                continue
            self._insert_region(step)
        graphs.erase_unused(list(self.plan.chunked))

    def _insert_call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.graph.inserting_before(self.output):
            return graphs.insert_call(self.graph, target, *args, **kwargs)

    def _replace_size_queries(self) -> None:
        """Reading the size of a chunked node would otherwise merge it."""
        for node in self.graph.find_nodes(op="call_function", target=aten.sym_size.int):
            size = get_fake_value(node)
            is_known = self.plan.is_unsharded_size(size) or self.plan.is_shard_size(size)
            if node.args[0] in self.plan.chunked and is_known:
                with self.graph.inserting_before(node):
                    graphs.replace_uses(node, self._insert_num_rows(size))
                self.graph.erase_node(node)

    def _insert_num_rows(self, size: Any) -> Any:
        if self.plan.is_unsharded_size(size):
            return self.plan.num_tokens
        return graphs.insert_shard_size(self.graph, self.plan.num_tokens, self.tp_size)

    def _get_layout(self, node: fx.Node) -> tuple[Any, int]:
        """The token axis of `node`, and the number of shards that its rows span."""
        x = get_fake_value(node)
        is_unsharded = self.plan.is_unsharded_size(token_ops.get_num_tokens(x))
        return token_ops.get_token_axis(x), self.plan.num_shards if is_unsharded else 1

    def _insert_region(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._insert_task(task)
        for node, index in list(self.in_flight):
            self._get_chunk(node, index)
        self.after = self.after[:1]
        # A merge holds its value twice, so it precedes the allocations that follow the region.
        for node in (node for task in tasks for node in task.nodes):
            if any(user not in self.plan.chunked for user in node.users):
                self._get_merged(node)

    def _insert_task(self, task: Task) -> None:
        for node in task.nodes:
            self._insert_chunk(node, task.chunk_index)
        if not any((node, task.chunk_index) in self.in_flight for node in task.nodes):
            # No start depends on this task, so the next wait must.
            results = (node for node in task.nodes if set(node.users).difference(task.nodes))
            chunks = (self.chunks[node, task.chunk_index] for node in results)
            self.after = self.after + [x for x in chunks if isinstance(get_fake_value(x), Tensor)]

    def _insert_chunk(self, node: fx.Node, index: int) -> None:
        kind, operands = self.plan.chunked[node]
        chunks = {operand: self._get_chunk(operand, index) for operand in operands}
        if kind == Kind.COLLECTIVE:
            name = rules.COLLECTIVES[graphs.get_wrapped_op_name(node)]
            start = self._insert_call(start_collective, chunks[operands[0]], name, self.after)
            self.in_flight[node, index], self.after = start, [start]
        elif kind == Kind.RESHAPE:
            x = get_fake_value(node)
            shape = [*[1] * self._get_layout(node)[0], -1, *token_ops.get_per_token_shape(x)]
            self.chunks[node, index] = self._insert_call(
                aten.reshape.default, chunks[operands[0]], shape
            )
        else:
            args, kwargs = fx.map_arg(
                (node.args, node.kwargs), lambda arg: chunks.get(arg) or self._get_merged(arg)
            )
            self.chunks[node, index] = self._insert_call(node.target, *args, **kwargs)

    def _get_chunk(self, node: fx.Node, index: int) -> fx.Node:
        """Waits for the chunk, or copies it from an unchunked node, on first use."""
        if start := self.in_flight.pop((node, index), None):
            x, name, _ = start.args
            wait = self._insert_call(wait_collective, start, x, name, self.tp_size, self.after)
            self.chunks[node, index] = self._insert_call(operator.getitem, wait, 0)
            self.after = [self._insert_call(operator.getitem, wait, 1)]
        elif (node, index) not in self.chunks:
            dim, num_shards = self._get_layout(node)
            self.chunks[node, index] = self._insert_call(
                take_chunk, node, dim, index, self.num_chunks, num_shards, self.after
            )
        return self.chunks[node, index]

    def _get_merged(self, node: fx.Node) -> fx.Node:
        if node in self.plan.chunked and node not in self.merged:
            self.merged[node] = self._insert_merged(node)
        return self.merged.get(node, node)

    def _insert_merged(self, node: fx.Node) -> fx.Node:
        if get_view_base(node):
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._get_merged)
            return self._insert_call(node.target, *args, **kwargs)
        dim, num_shards = self._get_layout(node)
        with self.graph.inserting_before(self.output):
            num_rows = self._insert_num_rows(get_fake_value(node).shape[dim])
        chunks = [self.chunks[node, index] for index in range(self.num_chunks)]
        return self._insert_call(merge_chunks, chunks, dim, num_rows, num_shards)
