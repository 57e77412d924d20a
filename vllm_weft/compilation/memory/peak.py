"""Estimates the activation memory that is live as a graph runs, node by node."""

import copy
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import SymInt, fx

from vllm_weft.compat.fx_memory import AliasTracker, StorageKey
from vllm_weft.compilation.graphs import get_fake_value, get_tensors
from vllm_weft.compilation.memory import aliases
from vllm_weft.compilation.memory.in_place import find_functionalized_calls, restore_in_place
from vllm_weft.ops.async_collectives import wait_collective


def evaluate_size(size: int | SymInt, num_tokens: int) -> int:
    """Evaluate `size` with every symbol set to `num_tokens`, as vLLM does."""
    return size if isinstance(size, int) else _substitute_symbols(size.node.expr, num_tokens)


@functools.lru_cache(maxsize=1024)
def _substitute_symbols(expression: Any, num_tokens: int) -> int:
    return int(expression.subs(dict.fromkeys(expression.free_symbols, num_tokens)))


class BufferTracker(AliasTracker):
    """Tracks the buffers of a Dynamo or ATen graph, with sizes at one token count.

    A buffer is live from its allocation to the last user of any alias. Per-token inputs are live
    throughout, since the caller holds them. Weights are not counted.
    """

    def __init__(self, graph: fx.Graph, num_tokens: int) -> None:
        self.num_tokens = num_tokens
        super().__init__(list(graph.nodes))
        self.input_bytes = 0
        # The buffers that the graph allocates, and their bytes.
        self.sizes: dict[StorageKey, int] = {}
        for key, node in self.storage_to_allocator.items():
            size = key.storage.nbytes()
            if node.op not in ("placeholder", "get_attr"):
                self.sizes[key] = evaluate_size(size, num_tokens)
            elif not isinstance(size, int):
                self.input_bytes += evaluate_size(size, num_tokens)

    def find_output_storages(self, node: fx.Node) -> Iterable[StorageKey]:
        if node.op == "output":
            return ()
        if base := aliases.get_view_base(node):
            return self.node_to_output_storages[base]
        is_getitem = node.target is operator.getitem and isinstance(
            get_fake_value(node.args[0]), tuple | list
        )
        result = (
            operator.getitem(*get_fake_value(node.args)) if is_getitem else get_fake_value(node)
        )
        return (StorageKey(x.untyped_storage(), x.device) for x in get_tensors(result))

    def count_users(self) -> Counter[StorageKey]:
        return Counter({key: len(self.storage_to_uses[key]) for key in self.sizes})

    def get_allocated_bytes(self, node: fx.Node) -> int:
        return sum(self.sizes.get(key, 0) for key in self.get_fresh_allocations(node))

    def get_freed_bytes(self, node: fx.Node, user_counts: Counter[StorageKey]) -> int:
        """`user_counts` counts the users that have not run yet, including `node`."""
        last_used = (key for key in self.get_storage_uses(node) if user_counts[key] == 1)
        unused = (key for key in self.get_fresh_allocations(node) if not user_counts[key])
        return sum(self.sizes.get(key, 0) for key in (*last_used, *unused))

    def get_live_bytes(self, order: Sequence[fx.Node]) -> list[int]:
        """For each node, the live bytes after it has run and before its inputs are freed."""
        user_counts, live, profile = self.count_users(), self.input_bytes, []
        for node in order:
            live += self.get_allocated_bytes(node)
            profile.append(live)
            live -= self.get_freed_bytes(node, user_counts)
            user_counts.subtract(self.get_storage_uses(node))
        return profile


def get_in_place_graph(graph: fx.Graph) -> fx.Graph:
    """`graph`, or a copy of it in which mutations are in-place and allocate nothing."""
    if find_functionalized_calls(graph):
        graph = copy.deepcopy(graph)
        restore_in_place(graph)
    return graph


def estimate_peak(graph: fx.Graph, num_tokens: int) -> int:
    graph = get_in_place_graph(graph)
    buffers = BufferTracker(graph, num_tokens)
    live_bytes = buffers.get_live_bytes(list(graph.nodes))
    return max(map(operator.add, live_bytes, _get_in_flight_bytes(graph, buffers)))


def _get_in_flight_bytes(graph: fx.Graph, buffers: BufferTracker) -> Iterator[int]:
    """For each node, the results of collectives that have started but are not in the graph yet."""
    changes: Counter[Any] = Counter()
    for wait in graph.find_nodes(op="call_function", target=wait_collective):
        changes[wait.args[0]] = buffers.get_allocated_bytes(wait)
        changes[wait] = -changes[wait.args[0]]
    return itertools.accumulate(changes[node] for node in graph.nodes)
