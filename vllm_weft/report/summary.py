"""Reduces report records to one entry for each feature, for the log, the metrics and `explain`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm_weft.report.records import ReportRecord, Tokens

BACKBONE = "backbone"
# The passes that change no graph.
_ANALYSES = ("peak_memory",)
# The passes that replace nothing of vLLM's, so that a skipped candidate is no fallback.
_CLEANUPS = ("in_place",)


@dataclass
class Feature:
    """A pass or a layer kernel, over all the token ranges of one model."""

    name: str
    model: str
    # The token counts for which it runs.
    ranges: list[Tokens] = field(default_factory=list)
    # The record of its last range.
    record: ReportRecord = field(default_factory=dict)
    # For each reason, the number of candidates that fall back to vLLM.
    fallbacks: Counter[str] = field(default_factory=Counter)
    # Why it has no range.
    reason: str | None = None
    # Whether the compile cache has lost its record, so that it may run all the same.
    is_unknown: bool = False

    @property
    def label(self) -> str:
        return self.name if self.model == BACKBONE else f"{self.name} ({self.model})"

    def count_steps(self, step_counts: Iterable[tuple[int, int]]) -> int:
        """Of the pairs `(num_tokens, num_steps)`, the steps that are in its ranges."""
        return sum(
            num_steps
            for num_tokens, num_steps in step_counts
            if any(tokens.covers(Tokens(num_tokens, num_tokens)) for tokens in self.ranges)
        )

    def format_ranges(self) -> str:
        return f"{' and '.join(map(str, self.ranges))} tokens"


def summarize_records(records: Iterable[ReportRecord]) -> list[Feature]:
    """Equal records, such as those of several ranks, count once."""
    features: dict[tuple[str, str], Feature] = {}
    for record in sorted(records, key=lambda record: record["range"][0]):
        if record["pass"] not in _ANALYSES:
            key = record["pass"], record["model"]
            _add_record(features.setdefault(key, Feature(*key)), record)
    return list(features.values())


def _add_record(feature: Feature, record: ReportRecord) -> None:
    if feature.name not in _CLEANUPS:
        feature.fallbacks |= Counter(record["left_alone"])
    feature.is_unknown |= record["rewrites"] is None
    if record["rewrites"]:
        start, end = record["range"]
        if feature.ranges and start <= (feature.ranges[-1].end or 0) + 1:
            previous = feature.ranges.pop()
            start, end = previous.start, max(previous.end or 0, end)
        feature.ranges.append(Tokens(start, end))
        feature.record, feature.reason = record, None
    # The reason inside a feature's token range says more than the one outside it.
    elif not feature.ranges and (not feature.reason or feature.reason.startswith("it runs for")):
        feature.reason = record["skipped"]


def group_by_reason(features: Iterable[Feature]) -> dict[str, list[str]]:
    """The labels of the features that have neither a range nor a fallback, for each reason."""
    labels: dict[str, list[str]] = {}
    for feature in features:
        if feature.reason and not feature.fallbacks:
            labels.setdefault(feature.reason, []).append(feature.label)
    return labels
