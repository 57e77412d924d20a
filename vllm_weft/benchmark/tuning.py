"""Times each pass enabled against disabled, and finds the token range in which it is faster."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from vllm_weft import settings
from vllm_weft.benchmark.engine import Engine, EngineSpec
from vllm_weft.benchmark.machine import Machine
from vllm_weft.benchmark.results import ProgressCallback
from vllm_weft.benchmark.workloads import (
    Workload,
    configure_for_workloads,
    run_interleaved,
    wait_until_ready,
)
from vllm_weft.compilation.base import Stage, Tokens
from vllm_weft.compilation.pass_registry import get_known_passes
from vllm_weft.selection.calibration.measurement import Measurement, find_best_interval
from vllm_weft.selection.features import collectives

T = TypeVar("T")
SEQUENCE_PARALLEL, OVERLAP = collectives.SequenceParallel.name, collectives.CollectiveOverlap.name
# The passes that rewrite collectives, each with the setting for its threshold and its lowest value.
_THRESHOLD_SETTINGS = {
    SEQUENCE_PARALLEL: (settings.SP_MIN_TOKENS, 1),
    OVERLAP: (settings.OVERLAP_MIN_TOKENS, 2),
}
# Token counts up to this are timed as a decode batch, and larger ones as one prefill.
_MAX_DECODE_BATCH_SIZE, _NUM_DECODE_STEPS = 32, 16


def get_pass_names() -> list[str]:
    return sorted(cls.name for cls in get_known_passes())


def create_workload(num_tokens: int) -> Workload:
    if num_tokens <= _MAX_DECODE_BATCH_SIZE:
        return Workload(num_tokens, 1, _NUM_DECODE_STEPS)
    return Workload(1, num_tokens, 1)


@dataclass
class TuningResult:
    name: str
    measurements: list[Measurement] = field(default_factory=list)
    # Why the pass was not timed.
    skip_reason: str | None = None
    # False for a full-graph pass, which runs for all token counts or none.
    supports_ranges: bool = True

    @property
    def is_significant(self) -> bool:
        return any(measurement.gain for measurement in self.measurements)

    @property
    def profitable_range(self) -> Tokens | None:
        """The contiguous token range with the highest gain (the longest on a tie), or None."""
        gains = [measurement.gain for measurement in self.measurements]
        gain, interval = find_best_interval(gains, self.supports_ranges)
        if gain <= 0:
            return None
        first, last = (self.measurements[interval][index].num_tokens for index in (0, -1))
        return Tokens(first if interval.start else 1, last if interval.stop < len(gains) else None)

    def to_json(self) -> dict[str, Any]:
        measurements = [
            {
                "tokens": measurement.num_tokens,
                "off": measurement.disabled_ms,
                "on": measurement.enabled_ms,
                "speedup": measurement.speedup_quartiles,
            }
            for measurement in self.measurements
        ]
        return {
            "pass": self.name,
            "pays": self.profitable_range,
            "skipped": self.skip_reason,
            "trials": measurements,
        }


def _format_passes(choices: Mapping[str, bool]) -> str:
    """Format `choices` as a value of VLLM_WEFT_PASSES."""
    return ",".join(
        f"{'+' if is_enabled else '-'}{name}" if name else "none"
        for name, is_enabled in choices.items()
    )


def _format_ranges(ranges: Mapping[str, Tokens]) -> str:
    """Format `ranges` as a value of VLLM_WEFT_RANGES."""
    return ",".join(
        f"{name}={r.start}-{r.end or ''}" for name, r in ranges.items() if r != Tokens()
    )


def recommend_settings(results: Sequence[TuningResult]) -> dict[str, str]:
    """The variables to set. A pass with no significant result keeps the user's setting."""
    choices, variables = dict(settings.PASSES.get()), {}
    ranges = {name: Tokens(*token_range) for name, token_range in settings.RANGES.get().items()}
    for result in (result for result in results if result.is_significant):
        choices[result.name] = result.profitable_range is not None
        token_range = result.profitable_range or Tokens()
        if result.name in _THRESHOLD_SETTINGS and result.profitable_range:
            setting, lowest = _THRESHOLD_SETTINGS[result.name]
            variables[setting.name] = str(max(token_range.start, lowest))
            token_range = Tokens(1, token_range.end)
        ranges[result.name] = token_range
    variables |= {
        settings.PASSES.name: _format_passes(choices),
        settings.RANGES.name: _format_ranges(ranges),
    }
    return {name: text for name, text in variables.items() if text}


def _get_setting(spec: EngineSpec, setting: settings.Setting[T]) -> T:
    """The value that an engine of `spec` would read."""
    return setting.parse(spec.env[setting.name]) if setting.name in spec.env else setting.get()


@dataclass
class Tuner:
    machine: Machine
    token_counts: Sequence[int]
    num_rounds: int
    progress: ProgressCallback

    def run(self, spec: EngineSpec, names: Sequence[str]) -> list[TuningResult]:
        """Tune each pass in `names`, or else each timed pass, with the other passes enabled."""
        if names:
            return self._tune_passes(spec, names, forced=names)
        timed = [cls.name for cls in get_known_passes() if cls.is_timed and cls.name != OVERLAP]
        # Without a GPU, forcing a GPU pass would only time its op's reference.
        forced = timed if self.machine.device == "cuda" else [SEQUENCE_PARALLEL]
        results = self._tune_passes(spec, timed, forced)
        if any(result.skip_reason == collectives.SINGLE_RANK_REASON for result in results):
            return [*results, TuningResult(OVERLAP, skip_reason=collectives.SINGLE_RANK_REASON)]
        # Chunks would distort the other passes' times, so it is tuned last, on their settings.
        spec = replace(spec, env=spec.env | recommend_settings(results))
        return results + self._tune_passes(spec, [OVERLAP], forced=[OVERLAP])

    def _tune_passes(
        self, spec: EngineSpec, names: Sequence[str], forced: Sequence[str]
    ) -> list[TuningResult]:
        classes = {cls.name: cls for cls in get_known_passes()}
        choices = _get_setting(spec, settings.PASSES) | dict.fromkeys(forced, True)
        workloads = list(map(create_workload, self.token_counts))
        spec = configure_for_workloads(spec, workloads, shares_device=True)
        self.progress("starting with the passes on", 0, 1)
        with self._start_engine(spec, choices, names) as enabled_engine:
            results = [
                TuningResult(name, supports_ranges=classes[name].stage != Stage.WHOLE_GRAPH)
                for name in names
            ]
            plan = [
                (result, self._select_token_counts(result, enabled_engine.report))
                for result in results
            ]
            steps, num_steps = itertools.count(), sum(len(n) + 1 for _, n in plan if n)
            for result, token_counts in (entry for entry in plan if entry[1]):
                self.progress(f"starting without {result.name}", next(steps), num_steps)
                without_pass = choices | {result.name: False}
                with self._start_engine(spec, without_pass, names) as disabled_engine:
                    engines = {"off": disabled_engine, "on": enabled_engine}
                    for num_tokens in token_counts:
                        self.progress(f"{result.name}: {num_tokens} tokens", next(steps), num_steps)
                        result.measurements.append(self._measure(engines, num_tokens))
        return results

    def _measure(self, engines: Mapping[str, Engine], num_tokens: int) -> Measurement:
        workload = create_workload(num_tokens)
        times = run_interleaved(engines, workload, self.num_rounds, self.machine.device)
        return Measurement(num_tokens, times["off"], times["on"])

    def _select_token_counts(self, result: TuningResult, report: list[dict[str, Any]]) -> list[int]:
        """The token counts at which the pass rewrote the model. If none, sets `skip_reason`."""
        records = [record for record in report if record["pass"] == result.name]
        active_ranges = [Tokens(*record["range"]) for record in records if record["rewrites"] != 0]
        token_counts = [
            n for n in self.token_counts if any(r.covers(Tokens(n, n)) for r in active_ranges)
        ]
        if not token_counts:
            reasons = dict.fromkeys(record["skipped"] for record in records if record["skipped"])
            result.skip_reason = "; ".join(reasons) or "it runs for none of these token counts"
        return token_counts

    @contextlib.contextmanager
    def _start_engine(
        self, spec: EngineSpec, choices: Mapping[str, bool], tuned: Sequence[str]
    ) -> Iterator[Engine]:
        """Start an engine in which the `tuned` passes run for every supported token count."""
        ranges = _get_setting(spec, settings.RANGES)
        kept = {name: Tokens(*r) for name, r in ranges.items() if name not in tuned}
        env = {
            settings.PASSES.name: _format_passes(choices),
            settings.RANGES.name: _format_ranges(kept),
        }
        for name in _THRESHOLD_SETTINGS.keys() & set(tuned):
            setting, lowest = _THRESHOLD_SETTINGS[name]
            env[setting.name] = str(lowest)
        with Engine(replace(spec, env=spec.env | env)) as engine:
            wait_until_ready(engine)
            yield engine
