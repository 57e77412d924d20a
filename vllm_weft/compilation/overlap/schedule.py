"""Orders a graph's nodes so that one chunk computes while another's collective is in flight."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import fx

from vllm_weft.compilation.overlap.plan import Plan
from vllm_weft.compilation.overlap.rules import Kind


class Task(NamedTuple):
    """The nodes between two collectives, for one chunk."""

    nodes: list[fx.Node]
    chunk_index: int


# A node that runs once, or the tasks of a region, at whose end no collective is in flight.
Step = fx.Node | list[Task]


def schedule_graph(graph: fx.Graph, plan: Plan, num_chunks: int) -> Iterator[Step]:
    """Makes each region as long as possible.

    An unchunked node moves after the region, or before it if the region needs its value.
    """
    region: dict[fx.Node, None] = {}
    # For each node that has moved after the region, whether it depends on the region.
    deferred: dict[fx.Node, bool] = {}

    def depends_on_region(nodes: Iterable[fx.Node]) -> bool:
        return any(node in region or deferred.get(node) for node in nodes)

    def hoist_nodes(nodes: Iterable[fx.Node]) -> Iterator[Step]:
        for node in nodes:
            if deferred.pop(node, None) is not None:
                yield from hoist_nodes(node.all_input_nodes)
                yield node

    def end_region() -> Iterator[Step]:
        if region:
            yield _order_tasks(_split_stages(list(region), plan), plan, num_chunks)
        yield from deferred
        region.clear()
        deferred.clear()

    for node in [item for item in graph.nodes if item.op != "placeholder"]:
        inputs = node.all_input_nodes
        if node in plan.chunked:
            operands = plan.chunked[node].operands
            unchunked_inputs = [x for x in inputs if x not in region or x not in operands]
            if not region or depends_on_region(unchunked_inputs):
                yield from end_region()
            yield from hoist_nodes(inputs)
            region[node] = None
        else:
            deferred[node] = depends_on_region(inputs)
            if node.is_impure():
                yield from end_region()


def _split_stages(region: list[fx.Node], plan: Plan) -> list[list[fx.Node]]:
    """A stage ends before the first node that reads one of its collectives."""
    stages: list[list[fx.Node]] = [[]]
    in_flight: set[fx.Node] = set()
    for node in region:
        if in_flight.intersection(node.all_input_nodes):
            stages.append([])
            in_flight.clear()
        stages[-1].append(node)
        if plan.chunked[node].kind == Kind.COLLECTIVE:
            in_flight.add(node)
    return stages


def _order_tasks(stages: list[list[fx.Node]], plan: Plan, num_chunks: int) -> list[Task]:
    """Stages with a matmul run in turn, each for all chunks.

    Any other stage, such as the norm between a reduce-scatter and an all-gather, hides nothing. It
    runs one chunk behind the preceding stage, so that its own collective starts early.
    """
    tasks, first_slot = {}, 0
    for position, nodes in enumerate(stages):
        lag = int(position > 0 and all(plan.chunked[node].kind != Kind.MATMUL for node in nodes))
        first_slot += 0 if lag else num_chunks
        # The last collective must start before the next stage's second-to-last chunk.
        last_slot = first_slot + 2 * num_chunks - 3
        for index in range(num_chunks):
            slot = min(first_slot + index + lag, last_slot)
            tasks[slot, lag, position, index] = Task(nodes, index)
    return [tasks[key] for key in sorted(tasks)]
