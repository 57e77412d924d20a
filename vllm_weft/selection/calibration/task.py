"""One unit of calibration, and its result. Both are plain data, which ranks exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_weft.report.records import Tokens
from vllm_weft.selection.calibration.measurement import Measurement


@dataclass(frozen=True)
class Task:
    """One variant of one feature on one layer shape."""

    feature: str
    shape: str
    variant: str
    # An alternative's failure rules out only that variant.
    is_alternative: bool
    tokens: Tokens
    token_counts: tuple[int, ...]
    is_timed: bool


@dataclass
class Result:
    # One for each token count that passed the check, in order. Untimed ones have no samples.
    measurements: list[Measurement] = field(default_factory=list)
    failure: str | None = None
    # The time limit in seconds that interrupted it, if one did.
    timeout: int | None = None


def merge_results(results: Sequence[Result]) -> Result:
    """One task's result over several ranks. The slowest rank sets the time of a step."""
    measurements = [
        Measurement(
            by_rank[0].num_tokens,
            [
                max(times)
                for times in zip(*(measurement.disabled_ms for measurement in by_rank), strict=True)
            ],
            [
                max(times)
                for times in zip(*(measurement.enabled_ms for measurement in by_rank), strict=True)
            ],
        )
        for by_rank in zip(*(result.measurements for result in results), strict=False)
    ]
    failure = next((result.failure for result in results if result.failure), None)
    timeouts = [result.timeout for result in results if result.timeout is not None]
    return Result(measurements, failure, min(timeouts, default=None))
