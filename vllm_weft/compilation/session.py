"""One compilation of one model: runs the stages on each subgraph and sums their outcomes."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import fx

from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.compilation.pipeline import Pipeline
from vllm_weft.report import report_cache
from vllm_weft.report.records import ReportRecord, create_record, create_skipped_record
from vllm_weft.selection.compiler import compiling_range

UNRECORDED = "it came from the compile cache, which has no record of what the passes did"


@dataclass
class Subgraph:
    """One subgraph, while it is compiled for one range."""

    pipeline: Pipeline
    tokens: Tokens
    graph: fx.GraphModule
    # Stays None if the compiled code comes from a cache, so that no pass runs.
    outcomes: dict[str, Outcome] | None = None
    # The key under which torch caches the compiled code.
    cache_key: str | None = None

    def run_stage(self, stage: Stage, graph: fx.Graph) -> None:
        self.outcomes = (self.outcomes or {}) | self.pipeline.run_stage(stage, graph, self.tokens)


# Inductor copies and pickles the pass manager, which therefore reads the config from here.
current_subgraph: ContextVar[Subgraph | None] = ContextVar("current_subgraph", default=None)


@dataclass
class Session:
    pipeline: Pipeline
    full_graph_outcomes: dict[str, Outcome] = field(default_factory=dict)
    range_outcomes: dict[Tokens, dict[str, Outcome]] = field(default_factory=dict)
    incomplete_ranges: set[Tokens] = field(default_factory=set)
    has_compiled: bool = False

    def rewrite_full_graph(self, module: fx.GraphModule) -> None:
        tokens = Tokens(1, self.pipeline.config.scheduler_config.max_num_batched_tokens)
        self.full_graph_outcomes = self.pipeline.run_stage(Stage.WHOLE_GRAPH, module.graph, tokens)
        if any(outcome.rewrites for outcome in self.full_graph_outcomes.values()):
            module.recompile()
        for name, selection in self.pipeline.selections.items():
            if not isinstance(selection, str):
                self.pipeline.passes[name].plan(module)

    @contextlib.contextmanager
    def compile_subgraph(self, graph: fx.GraphModule, tokens: Tokens) -> Iterator[Subgraph]:
        """Identical subgraphs are compiled once, but each counts in the report."""
        for pass_ in self.pipeline.get_active_passes(tokens):
            graph = pass_.adapt(graph)
        subgraph = Subgraph(self.pipeline, tokens, graph)
        with contextlib.ExitStack() as stack:
            stack.callback(current_subgraph.reset, current_subgraph.set(subgraph))
            stack.callback(compiling_range.reset, compiling_range.set(tokens))
            yield subgraph
        outcomes = subgraph.outcomes
        self.has_compiled |= outcomes is not None
        if subgraph.cache_key and outcomes is None:
            outcomes = report_cache.load_outcomes(subgraph.cache_key)
        elif subgraph.cache_key:
            report_cache.save_record(subgraph.cache_key, outcomes)
        if outcomes is None:
            self.incomplete_ranges.add(tokens)
        totals = self.range_outcomes.setdefault(tokens, defaultdict(Outcome))
        for name, outcome in (outcomes or {}).items():
            totals[name].add(outcome)

    def create_records(self) -> list[ReportRecord]:
        return [
            record
            for tokens in sorted(self.range_outcomes)
            for pass_ in self.pipeline.passes.values()
            for record in self._create_pass_records(pass_, tokens)
        ]

    def _create_pass_records(self, pass_: Pass, tokens: Tokens) -> list[ReportRecord]:
        name = pass_.name
        if reason := self.pipeline.get_disabled_reason(name, tokens):
            return [create_skipped_record(name, tokens, reason)]
        if name not in self.full_graph_outcomes and tokens in self.incomplete_ranges:
            return [create_unknown_record(name, tokens)]
        outcome = self.full_graph_outcomes.get(name) or self.range_outcomes[tokens][name]
        launch_range = pass_.get_launch_range() if outcome.rewrites else tokens
        if isinstance(launch_range, str):
            return [create_skipped_record(name, tokens, launch_range)]
        reason = f"it runs for {launch_range} tokens"
        return [
            create_record(name, part, outcome, pass_.no_match)
            if launch_range.covers(part)
            else create_skipped_record(name, part, reason)
            for part in _split_range(tokens, launch_range)
        ]


def _split_range(tokens: Tokens, inner: Tokens) -> list[Tokens]:
    """The nonempty parts of `tokens` that lie below, inside and above `inner`."""
    below = [Tokens(1, inner.start - 1)] if inner.start > 1 else []
    above = [Tokens(inner.end + 1)] if inner.end else []
    return [part for part in map(tokens.shared_with, (*below, inner, *above)) if part]


def create_unknown_record(name: str, tokens: Tokens) -> ReportRecord:
    """The pass may have rewritten the graph: the count is unknown, which is not zero."""
    return create_skipped_record(name, tokens, UNRECORDED) | {"rewrites": None}
