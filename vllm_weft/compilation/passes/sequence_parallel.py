"""Sequence parallelism: between two collectives, each rank works on its share of the tokens."""

from collections import Counter
from typing import TYPE_CHECKING

from torch import fx

from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.compilation.sharding import plan, splits
from vllm_weft.compilation.sharding.flow import Flow, FlowAnalyzer, Role
from vllm_weft.compilation.sharding.fuse import fuse_norm_steps
from vllm_weft.compilation.sharding.rewrite import Rewriter
from vllm_weft.compilation.sharding.traffic import count_traffic
from vllm_weft.ops import collectives
from vllm_weft.selection.features import FEATURES
from vllm_weft.selection.features.collectives import CollectiveOverlap

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_COLLECTIVES = (Role.REDUCED, Role.GATHERED)
_UNSHARDED_REASON = "weft_unsharded_reason"


class SequenceParallel(Pass):
    name = "sequence_parallel"
    stage = Stage.BEFORE_VLLM
    no_match = "the graph has no tensor-parallel all-reduce or all-gather over tokens"

    def __init__(self, config: "VllmConfig", forced: bool = False) -> None:
        super().__init__(config, forced)
        # Why the plan left collectives unsharded in the subgraph that is being compiled.
        self.planned_reasons: Counter[str] = Counter()

    @property
    def tp_size(self) -> int:
        return int(self.config.parallel_config.tensor_parallel_size)

    @property
    def only_savings(self) -> bool:
        """Unless a setting requests more, apply only the rewrite that removes a collective."""
        return not (self.forced or FEATURES[self.name].is_forced())

    def key(self) -> str:
        return f"{self.name} {self.tp_size}"

    def plan(self, full_graph: fx.GraphModule) -> None:
        compilation = self.config.compilation_config
        splitting = [] if compilation.use_inductor_graph_partition else compilation.splitting_ops
        flow = FlowAnalyzer(self.tp_size, is_full_graph=True, functionalized_later=True).analyze(
            full_graph.graph
        )
        sharded = plan.choose_sharded_nodes(flow, only_savings=self.only_savings)
        splits.mark_splits(full_graph.graph, flow, sharded, splitting)
        for node, reason in _get_unsharded_reasons(flow, sharded, self.only_savings).items():
            node.meta[_UNSHARDED_REASON] = reason

    def adapt(self, subgraph: fx.GraphModule) -> fx.GraphModule:
        calls = (node for node in subgraph.graph.nodes if node.op != "placeholder")
        self.planned_reasons = Counter(
            node.meta[_UNSHARDED_REASON] for node in calls if _UNSHARDED_REASON in node.meta
        )
        return splits.insert_split_ops(subgraph, self.tp_size)

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        overlap = self.kernel_plan.selections[CollectiveOverlap.name]
        outcome = shard_by_token(
            graph,
            self.tp_size,
            only_savings=self.only_savings,
            # The fused step is blocking, so it cannot overlap with compute.
            fuse_norms=not (isinstance(overlap, Tokens) and overlap.covers(tokens)),
        )
        # A subgraph would report its graph splits; the full graph gives the root cause.
        if outcome.left_alone.total() == self.planned_reasons.total():
            outcome.left_alone = self.planned_reasons
        return outcome


def shard_by_token(
    graph: fx.Graph,
    tp_size: int,
    *,
    only_savings: bool = False,
    is_full_graph: bool = False,
    fuse_norms: bool = True,
) -> Outcome:
    """Rewrite an ATen graph. With `is_full_graph`, its per-token inputs count as replicated."""
    outcome, before = Outcome(), count_traffic(graph.nodes, tp_size, packed=False)
    flow = FlowAnalyzer(tp_size, is_full_graph=is_full_graph, functionalized_later=False).analyze(
        graph
    )
    sharded = plan.choose_sharded_nodes(flow, only_savings=only_savings)
    outcome.rewrites = sum(flow.roles[node] in _COLLECTIVES for node in sharded)
    outcome.totals["sharded_ops"] = sum(flow.roles[node] == Role.PER_TOKEN for node in sharded)
    outcome.left_alone.update(_get_unsharded_reasons(flow, sharded, only_savings).values())
    Rewriter(graph, flow, sharded).run()
    for node in graph.find_nodes(op="call_function", target=collectives.assume_replicated):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    outcome.totals["fused_steps"] = fuse_norm_steps(graph) if fuse_norms else 0
    for suffix, counts in (("before", before), ("after", count_traffic(graph.nodes, tp_size))):
        outcome.totals.update({f"{name}_{suffix}": count for name, count in counts.items()})
    return outcome


def _get_unsharded_reasons(
    flow: Flow, sharded: set[fx.Node], only_savings: bool
) -> dict[fx.Node, str]:
    left = (n for n, role in flow.roles.items() if role in _COLLECTIVES and n not in sharded)
    return {node: _get_unsharded_reason(flow, node, only_savings) for node in left}


def _get_unsharded_reason(flow: Flow, source: fx.Node, only_savings: bool) -> str:
    for user in source.users:
        if user in flow.unsupported_reasons:
            return flow.unsupported_reasons[user]
        if flow.roles.get(user) == Role.RESHAPE:
            return _get_unsharded_reason(flow, user, only_savings)
    if only_savings:
        return "sharding it would remove no collective"
    return "sharding it would send more bytes, since later work needs every row"
