"""Token ranges, pass outcomes, and the report record that joins them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_weft import settings

ReportRecord = dict[str, Any]


class Tokens(NamedTuple):
    """Token counts from `start` to `end`, inclusive. An `end` of None is unbounded."""

    start: int = 1
    end: int | None = None

    def covers(self, other: "Tokens") -> bool:
        within_end = self.end is None or (other.end is not None and other.end <= self.end)
        return self.start <= other.start and within_end

    def shared_with(self, other: "Tokens") -> "Tokens | None":
        """The intersection, or None if it is empty."""
        start = max(self.start, other.start)
        end = min(filter(None, (self.end, other.end)), default=None)
        return Tokens(start, end) if end is None or start <= end else None

    def __str__(self) -> str:
        return f"{self.start} or more" if self.end is None else f"{self.start} to {self.end}"


@dataclass
class Outcome:
    """What a pass did to one graph, or, summed, to all the graphs of a range."""

    rewrites: int = 0
    # For each reason, the number of candidates that fall back to vLLM.
    left_alone: Counter[str] = field(default_factory=Counter)
    # Report fields that are reduced over graphs by sum, and by maximum.
    totals: Counter[str] = field(default_factory=Counter)
    peaks: Counter[str] = field(default_factory=Counter)
    # For each diff, the number of graphs that have it.
    diffs: Counter[str] = field(default_factory=Counter)

    def leave(self, reason: str) -> None:
        """Count one skipped candidate."""
        self.left_alone[reason] += 1

    def fuse(
        self, tokens: Tokens, *, launches: int, bytes_per_token: int, independent: bool = False
    ) -> bool:
        """Count one fusion and its savings if it is profitable. The caller then applies it.

        `independent` means that neither fused part consumes the other. Only such a fusion must
        meet VLLM_WEFT_FUSION_MIN_BYTES: rejecting any other would just add launches.
        """
        if independent and bytes_per_token * tokens.start < settings.FUSION_MIN_BYTES.get():
            self.leave(f"it saves less than {settings.FUSION_MIN_BYTES.name}")
            return False
        self.rewrites += 1
        self.totals.update(launches_saved=launches, bytes_saved_per_token=bytes_per_token)
        return True

    def add(self, other: "Outcome") -> None:
        self.rewrites += other.rewrites
        self.left_alone.update(other.left_alone)
        self.totals.update(other.totals)
        self.diffs.update(other.diffs)
        self.peaks.update({name: max(0, n - self.peaks[name]) for name, n in other.peaks.items()})


def create_record(name: str, tokens: Tokens, outcome: Outcome, default_reason: str) -> ReportRecord:
    """`default_reason` applies if `outcome` has neither rewrites nor skip reasons."""
    skipped = None if outcome.rewrites else "; ".join(outcome.left_alone) or default_reason
    return {
        "range": list(tokens),
        "pass": name,
        "rewrites": outcome.rewrites,
        "skipped": skipped,
        "left_alone": dict(outcome.left_alone),
        **outcome.totals,
        **outcome.peaks,
        **({"diffs": dict(outcome.diffs)} if outcome.diffs else {}),
    }


def create_skipped_record(name: str, tokens: Tokens, reason: str) -> ReportRecord:
    return create_record(name, tokens, Outcome(), reason)


def format_speedups(speedups: Sequence[float]) -> str:
    """The lowest and the highest, as in "0.68x to 1.12x"."""
    return " to ".join(
        dict.fromkeys(f"{speedup:.2f}x" for speedup in (min(speedups), max(speedups)))
    )
