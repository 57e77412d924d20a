"""Turns results into a plan. It is a pure function, so ranks with equal results get equal plans."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm_weft import settings
from vllm_weft.report.records import Tokens, format_speedups
from vllm_weft.selection.calibration.measurement import Measurement, find_best_interval
from vllm_weft.selection.calibration.task import Result, Task
from vllm_weft.selection.feature import Feature
from vllm_weft.selection.plan import ShapePlan

# A tie counts as this loss, so that a range neither starts nor ends with one.
_TIE_GAIN = -1e-6
# An alternative must beat the default variant by this much at each token count.
_MIN_ALTERNATIVE_GAIN = 0.02


def get_fault(results: Mapping[Task, Result]) -> str | None:
    """The first failure among one feature's `results` that turns all of it off."""
    for task, result in results.items():
        if result.failure and not task.is_alternative:
            return f"{result.failure}, for {task.shape}"
    return None


def get_timeout_reason(result: Result) -> str | None:
    if result.timeout is None:
        return None
    return (
        f"calibration did not reach it within {settings.CALIBRATION_TIMEOUT.name}={result.timeout}"
    )


def decide_shape(feature: Feature, results: Mapping[Task, Result]) -> ShapePlan:
    """`results` are those of one shape's variants, with the default one first."""
    (task, result), *_ = results.items()
    if not task.is_timed or not result.measurements:
        return ShapePlan(get_timeout_reason(result) or task.tokens, task.variant)
    candidates = [
        _evaluate_variant(feature, task, result)
        for task, result in results.items()
        if result.measurements and not result.failure
    ]
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _evaluate_variant(feature: Feature, task: Task, result: Result) -> tuple[float, ShapePlan]:
    """The variant's plan, and a score by which to compare it with the others."""
    measurements = result.measurements
    gains = [_compute_gain(measurement, feature.min_speedup) for measurement in measurements]
    gain, interval = find_best_interval(gains, feature.supports_ranges)
    speedups = {
        measurement.num_tokens: round(measurement.speedup, 3) for measurement in measurements
    }
    is_complete = result.timeout is None
    if gain <= 0 or not (is_complete or feature.supports_ranges):
        reason = get_timeout_reason(result) or _describe_loss(task, measurements, feature)
        return -float(task.is_alternative), ShapePlan(reason, task.variant, speedups)
    counts = task.token_counts[interval]
    end = task.tokens.end if counts[-1] == task.token_counts[-1] else counts[-1]
    tokens = Tokens(counts[0], end) if feature.supports_ranges else task.tokens
    penalty = _MIN_ALTERNATIVE_GAIN * len(counts) * task.is_alternative
    return max(gain - penalty, 1e-9), ShapePlan(tokens, task.variant, speedups)


def _compute_gain(measurement: Measurement, min_speedup: float) -> float:
    enabled_ms = [ms * min_speedup for ms in measurement.enabled_ms]
    return replace(measurement, enabled_ms=enabled_ms).gain or _TIE_GAIN


def _describe_loss(task: Task, measurements: Sequence[Measurement], feature: Feature) -> str:
    ratio = format_speedups([measurement.speedup for measurement in measurements])
    required = f"; it needs {feature.min_speedup:g}x" if feature.min_speedup > 1 else ""
    return f"it measured {ratio} of vLLM's speed, for {task.shape}{required}"
