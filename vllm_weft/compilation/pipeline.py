"""Orders the passes, and decides for a config which of them run in which compile range."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import fx

from vllm_weft import settings
from vllm_weft.compilation import graph_diff, pass_registry
from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.selection.compiler import get_custom_compiler_platform, get_uncompiled_reason
from vllm_weft.selection.ranges import Selection, apply_settings, disable_range, is_forced

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Pipeline:
    def __init__(self, config: "VllmConfig", classes: Iterable[type[Pass]] | None = None) -> None:
        self.config = config
        classes = classes or pass_registry.load_pass_classes()
        if platform := get_custom_compiler_platform():
            classes = map(platform.adapt_pass, classes)
        classes = sorted(classes, key=lambda cls: (cls.stage, cls.order, cls.name))
        pass_registry.validate_pass_choices(pass_registry.describe_passes(classes))
        self.passes = {cls.name: cls(config, is_forced(cls.name)) for cls in classes}
        self.selections = {name: self._select(pass_) for name, pass_ in self.passes.items()}

    def _select(self, pass_: Pass) -> Selection:
        reason = get_uncompiled_reason(self.config)
        if reason:  # A cause that a setting would remove must not hide this one.
            pass_ = type(pass_)(self.config, True)
        return apply_settings(pass_.name, lambda: disable_range(pass_.tokens(), reason))

    def configure(self) -> None:
        """Let each enabled pass adjust the config, and end compile ranges at its thresholds."""
        endpoints: set[int] = set()
        for name, tokens in self.selections.items():
            if isinstance(tokens, str):
                continue
            self.passes[name].configure()
            if self.passes[name].stage > Stage.WHOLE_GRAPH:
                # vLLM drops an endpoint of 1, so the first range reaches 2 at least.
                endpoints.update(max(end, 2) for end in (tokens.start - 1, tokens.end) if end)
        compilation = self.config.compilation_config
        for name, setting in settings.INDUCTOR.items():
            if (limit := setting.get()) is not None:
                compilation.inductor_compile_config.setdefault(name, limit)
        if endpoints:
            endpoints.update(compilation.compile_ranges_endpoints or ())
            compilation.compile_ranges_endpoints = sorted(endpoints)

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
