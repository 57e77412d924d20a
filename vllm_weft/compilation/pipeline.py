"""Orders the passes, and decides for a config which of them run in which compile range."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import fx

from vllm_weft import settings
from vllm_weft.compilation import graph_diff, pass_registry
from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.selection.compiler import get_custom_compiler_platform, get_uncompiled_reason
from vllm_weft.selection.feature import Kind
from vllm_weft.selection.features import get_or_resolve_plan, resolve_selection
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import Selection, is_forced

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Pipeline:
    def __init__(
        self,
        config: "VllmConfig",
        classes: Iterable[type[Pass]] | None = None,
        plan: KernelPlan | None = None,
    ) -> None:
        """`plan` is by default the worker's."""
        self.config, self.plan = config, plan or get_or_resolve_plan(config)
        classes = classes or pass_registry.load_pass_classes()
        if platform := get_custom_compiler_platform():
            classes = map(platform.adapt_pass, classes)
        classes = sorted(classes, key=lambda cls: (cls.stage, cls.order, cls.name))
        pass_registry.validate_pass_choices(pass_registry.describe_passes(classes))
        self.passes = {cls.name: cls(config, is_forced(cls.name)) for cls in classes}
        for pass_ in self.passes.values():
            pass_.kernel_plan = self.plan
        self.selections = {
            name: self.plan.selections.get(name) or self._select_extension(pass_)
            for name, pass_ in self.passes.items()
        }

    def _select_extension(self, pass_: Pass) -> Selection:
        # A cause that a setting would remove must not hide that the model is not compiled.
        if get_uncompiled_reason(self.config):
            pass_ = type(pass_)(self.config, True)
        return resolve_selection(pass_.name, Kind.PASS, self.config, pass_.tokens)

    def configure(self) -> None:
        """Let each enabled pass adjust the config, before the workers start."""
        for name, tokens in self.selections.items():
            if isinstance(tokens, Tokens):
                self.passes[name].configure()
        inductor = self.config.compilation_config.inductor_compile_config
        for name, setting in settings.INDUCTOR.items():
            if (limit := setting.get()) is not None:
                inductor.setdefault(name, limit)

    def split_compile_ranges(self) -> None:
        """End compile ranges at the passes' thresholds. vLLM reads them only in its workers."""
        endpoints = {
            # vLLM drops an endpoint of 1, so the first range reaches 2 at least.
            max(end, 2)
            for name, tokens in self.selections.items()
            if isinstance(tokens, Tokens) and self.passes[name].stage > Stage.WHOLE_GRAPH
            for end in (tokens.start - 1, tokens.end)
            if end
        }
        compilation = self.config.compilation_config
        if existing := compilation.compile_ranges_endpoints:
            added = (end for end in endpoints if end < max(existing))
            compilation.compile_ranges_endpoints = sorted({*existing, *added})

    def get_disabled_reason(self, name: str, tokens: Tokens) -> str | None:
        """Why a pass does not run in a compile range, or None if it does."""
        selection = self.selections[name]
        if isinstance(selection, str):
            return selection
        if self.passes[name].stage == Stage.WHOLE_GRAPH or selection.covers(tokens):
            return None
        return f"it runs for {selection} tokens"

    def get_active_passes(self, tokens: Tokens) -> list[Pass]:
        return [p for p in self.passes.values() if not self.get_disabled_reason(p.name, tokens)]

    def run_stage(self, stage: Stage, graph: fx.Graph, tokens: Tokens) -> dict[str, Outcome]:
        active = self.get_active_passes(tokens)
        for pass_ in active if stage == Stage.BEFORE_VLLM else ():
            pass_.observe(graph, tokens)
        return {p.name: _apply_pass(p, graph, tokens) for p in active if p.stage == stage}


def _apply_pass(pass_: Pass, graph: fx.Graph, tokens: Tokens) -> Outcome:
    from vllm_weft.compilation.memory.guard import rewrite_with_peak_guard

    before = graph_diff.format_nodes(graph) if settings.GRAPH_DIFF.get() else None
    if pass_.is_fusion:
        outcome = rewrite_with_peak_guard(pass_, graph, tokens)
    else:
        outcome = pass_.rewrite(graph, tokens)
    if before is not None and outcome.rewrites:
        outcome.diffs[graph_diff.compute_diff(before, graph)] += 1
    return outcome
