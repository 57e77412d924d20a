"""Runs a graph's nodes in the order that needs the least memory."""

from torch import fx

from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens


class MemoryOrder(Pass):
    name = "memory_order"
    stage = Stage.LOWERED
    order = 10
    is_timed = False
    no_match = "no order that it tried has a lower peak"

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        from vllm_weft.compilation.memory.order import minimize_peak

        before, after = minimize_peak(graph, self.most_tokens(tokens))
        outcome = Outcome(rewrites=int(after < before))
        outcome.peaks.update(peak_bytes_before=before, peak_bytes_after=after)
        return outcome
