"""Overlaps tensor-parallel collectives with compute, by running them as token chunks."""

from torch import fx

from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.compilation.overlap import rules
from vllm_weft.compilation.overlap.plan import plan_chunks
from vllm_weft.compilation.overlap.quantized_matmuls import collapse_matmuls, expand_matmuls
from vllm_weft.compilation.overlap.rewrite import ChunkRewriter
from vllm_weft.compilation.sharding.traffic import count_traffic
from vllm_weft.selection import overlap
from vllm_weft.selection.features.collectives import get_num_chunks


class CollectiveOverlap(Pass):
    name = "collective_overlap"
    stage = Stage.BEFORE_VLLM
    # After sequence parallelism, whose collectives it also overlaps.
    order = 5
    no_match = "the graph has no tensor-parallel all-reduce"

    def key(self) -> str:
        tp_size = self.config.parallel_config.tensor_parallel_size
        return f"{self.name} {tp_size} {overlap.get_unchunked_moe_reason(self.config)}"

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        return overlap_collectives(
            graph,
            self.config.parallel_config.tensor_parallel_size,
            get_num_chunks(self.config, self.kernel_plan),
            overlap.get_unchunked_moe_reason(self.config),
        )


def overlap_collectives(
    graph: fx.Graph, tp_size: int, num_chunks: int, moe_reason: str | None = None
) -> Outcome:
    """Rewrite an ATen graph. `moe_reason` says why MoE layers stay unchunked, if they must."""
    if any(map(rules.is_collective, graph.nodes)):
        collapse_matmuls(graph)
    plan = plan_chunks(graph, tp_size, moe_reason)
    collectives = plan.get_nodes(rules.Kind.COLLECTIVE)
    outcome = Outcome(rewrites=len(collectives), left_alone=plan.skip_reasons)
    if moe_reason:
        outcome.left_alone.update(moe_reason for node in graph.nodes if rules.is_moe_layer(node))
    outcome.totals.update(
        sent_bytes_per_token=count_traffic(graph.nodes, tp_size)["bytes_per_token"],
        overlapped_bytes_per_token=count_traffic(collectives, tp_size)["bytes_per_token"],
        chunked_matmuls=len(plan.get_nodes(rules.Kind.MATMUL)),
    )
    if collectives:
        outcome.peaks["chunks"] = num_chunks
        ChunkRewriter(graph, plan, tp_size, num_chunks).run()
    expand_matmuls(graph)
    return outcome
