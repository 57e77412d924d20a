"""Reorders a graph to lower its peak memory, for backends that run nodes in graph order."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from vllm_weft.compat.fx_ops import OpOverload
from vllm_weft.compilation.graphs import get_mutated_arguments
from vllm_weft.compilation.memory.peak import BufferTracker

Dependencies = dict[fx.Node, set[fx.Node]]


def minimize_peak(graph: fx.Graph, num_tokens: int) -> tuple[int, int]:
    """Apply the best of three topological orders if it lowers the peak. Returns both peaks.

    The choice depends only on the graph, so it is the same on every rank.
    """
    buffers = BufferTracker(graph, num_tokens)
    inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    dependencies, output = find_dependencies(calls, buffers), graph.output_node()

    def get_peak(order: list[fx.Node]) -> int:
        return max(buffers.get_live_bytes([*inputs, *order, output]))

    orders = [
        calls,
        *(
            order(dependencies, buffers)
            for order in (sort_by_least_peak, sort_breadth_first, sort_depth_first)
        ),
    ]
    best = min(orders, key=get_peak)
    if best is not calls:
        for node in best:
            output.prepend(node)
    return get_peak(calls), get_peak(best)


def _has_side_effects(node: fx.Node) -> bool:
    """True for collectives, random ops and opaque ops such as attention."""
    if not isinstance(node.target, OpOverload):
        return getattr(node.target, "__module__", None) != operator.getitem.__module__
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return is_random or node.target.namespace not in ("aten", "prims", "vllm_ir")


def find_dependencies(calls: list[fx.Node], buffers: BufferTracker) -> Dependencies:
    """Each node's predecessors: its operands, earlier side effects and conflicting accesses."""
    dependencies: Dependencies = {}
    last_effect: list[fx.Node] = []
    last_write: dict[Any, list[fx.Node]] = defaultdict(list)
    reads: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in calls:
        dependencies[node] = {other for other in node.all_input_nodes if other in dependencies}
        if _has_side_effects(node):
            dependencies[node].update(last_effect)
            last_effect = [node]
        mutated = list(get_mutated_arguments(node.target, node.args, node.kwargs))
        # Without a schema, an op with side effects may mutate any operand.
        if _has_side_effects(node) and not isinstance(node.target, OpOverload):
            mutated = node.all_input_nodes
        written = {key for other in mutated for key in buffers.node_to_output_storages[other]}
        for key in buffers.get_storage_uses(node):
            dependencies[node].update(last_write[key])
            if key in written:
                dependencies[node].update(reads.pop(key, ()))
                last_write[key] = [node]
            else:
                reads[key].append(node)
    return dependencies


def _sort_topologically(
    dependencies: Dependencies, select_next: Callable[[list[fx.Node]], fx.Node]
) -> list[fx.Node]:
    """`select_next` chooses among the ready nodes, which are listed oldest first."""
    in_degrees = {node: len(predecessors) for node, predecessors in dependencies.items()}
    successors = defaultdict(list)
    for node, predecessors in dependencies.items():
        for other in predecessors:
            successors[other].append(node)
    order, ready = [], [node for node in dependencies if not in_degrees[node]]
    while ready:
        order.append(node := select_next(ready))
        ready.remove(node)
        for successor in successors[node]:
            in_degrees[successor] -= 1
            if not in_degrees[successor]:
                ready.append(successor)
    return order


def sort_by_least_peak(dependencies: Dependencies, buffers: BufferTracker) -> list[fx.Node]:
    """Greedily select the node that raises the peak least, then the one that frees the most."""
    user_counts, live, peak = buffers.count_users(), 0, 0

    def get_cost(node: fx.Node) -> tuple[int, int, fx.Node]:
        size = buffers.get_allocated_bytes(node)
        return max(live + size, peak), size - buffers.get_freed_bytes(node, user_counts), node

    def select_next(ready: list[fx.Node]) -> fx.Node:
        nonlocal live, peak
        peak, growth, node = min(map(get_cost, ready))
        live += growth
        user_counts.subtract(buffers.get_storage_uses(node))
        return node

    return _sort_topologically(dependencies, select_next)


def sort_breadth_first(dependencies: Dependencies, buffers: BufferTracker) -> list[fx.Node]:
    return _sort_topologically(dependencies, operator.itemgetter(0))


def sort_depth_first(dependencies: Dependencies, buffers: BufferTracker) -> list[fx.Node]:
    """Schedule each node directly after its dependencies, starting from the sinks."""
    order: dict[fx.Node, None] = {}
    needed = set[fx.Node]().union(*dependencies.values())
    stack = [node for node in reversed(dependencies) if node not in needed]
    while stack:
        if missing := [other for other in dependencies[stack[-1]] if other not in order]:
            stack += sorted(missing, reverse=True)
        else:
            order[stack.pop()] = None
    return list(order)
