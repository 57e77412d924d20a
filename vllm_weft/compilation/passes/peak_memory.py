"""Reports each range's estimated peak activation memory, before and after the other passes."""

import copy

from torch import fx

from vllm_weft import settings
from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.log import logger


class PeakMemory(Pass):
    name = "peak_memory"
    # Before lowering, an IR op is one node. After it, every step that Inductor will fuse is one.
    stage = Stage.AFTER_VLLM
    order = 1000
    is_timed = False
    no_match = "it only estimates"

    def observe(self, graph: fx.Graph, tokens: Tokens) -> None:
        from vllm_weft.compilation.memory.peak import estimate_peak

        self.peak_before = estimate_peak(graph, self.most_tokens(tokens))

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        from vllm_weft.compilation.memory.peak import estimate_peak

        outcome = Outcome()
        after = estimate_peak(graph, self.most_tokens(tokens))
        outcome.peaks.update(peak_bytes_before=self.peak_before, peak_bytes_after=after)
        if settings.VERIFY_MEMORY.get():
            self._verify(graph, tokens, outcome)
        return outcome

    def _verify(self, graph: fx.Graph, tokens: Tokens, outcome: Outcome) -> None:
        from vllm import forward_context

        from vllm_weft.compilation.memory.peak import get_in_place_graph
        from vllm_weft.compilation.memory.verify import verify_peak

        # vLLM compiles during its profiling run, whose context suits only the largest token count.
        limit = self.config.scheduler_config.max_num_batched_tokens
        if tokens.end != limit:
            return
        # MoE layers count their calls in the context, and the actual run is still to come.
        context = copy.copy(forward_context.get_forward_context())
        with forward_context.override_forward_context(context):
            verdict = verify_peak(get_in_place_graph(graph), limit, graph.owning_module)
        outcome.peaks["peak_bytes_measured"] = verdict.measured_peak
        if verdict.first_error:
            outcome.leave(verdict.first_error)
            logger.warning("vllm-weft: %s", verdict.first_error)
