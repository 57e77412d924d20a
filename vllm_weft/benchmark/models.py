"""Benchmarks a model with and without the plugin."""

import contextlib
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_weft.benchmark.engine import Engine, EngineSpec
from vllm_weft.benchmark.machine import Machine
from vllm_weft.benchmark.results import WEFT_VARIANT, BenchmarkResult, ProgressCallback
from vllm_weft.benchmark.roofline import Roofline
from vllm_weft.benchmark.workloads import (
    Workload,
    configure_for_workloads,
    run_interleaved,
    wait_until_ready,
)

_CPU_WORKLOADS = Workload(1, 32, 32), Workload(16, 32, 32), Workload(1, 512, 1)
_DECODE_SIZES = (1, 128, 128), (4, 128, 128), (32, 128, 64), (256, 128, 64), (1, 8192, 128)
_ACCELERATOR_WORKLOADS = (
    *(Workload(*sizes, is_sampled) for is_sampled in (False, True) for sizes in _DECODE_SIZES),
    Workload(8, 8192, 64),
    *(Workload(1, input_len, 1) for input_len in (200, 1000, 8192)),
)
_CACHE_VARIABLES = "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
# Larger batches keep the GPU busy, so their wall time equals their GPU time.
_MAX_TRACED_REQUESTS = 4


def get_default_workloads(machine: Machine) -> Sequence[Workload]:
    return _CPU_WORKLOADS if machine.device == "cpu" else _ACCELERATOR_WORKLOADS


@dataclass
class ModelBenchmark:
    machine: Machine
    workloads: Sequence[Workload]
    num_rounds: int
    progress: ProgressCallback
    # Run both engines concurrently and interleave their rounds, instead of one after the other.
    together: bool = False
    # Time each engine's start-up with an empty compile cache, and again with a warm one.
    time_starts: bool = False

    num_blocks: dict[str, float] = field(default_factory=dict)
    # For each workload and variant, each kernel's launch count and milliseconds.
    kernels: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    # Each pass's maximum rewrite count over the compile ranges.
    rewrites: dict[str, int] = field(default_factory=dict)
    _results: dict[tuple[str, str], BenchmarkResult] = field(default_factory=dict)
    _step_counter: Iterator[int] = field(default_factory=itertools.count)

    def run(self, spec: EngineSpec) -> list[BenchmarkResult]:
        spec = configure_for_workloads(spec, self.workloads, shares_device=self.together)
        baseline, baseline_env = self.machine.get_baseline()
        with tempfile.TemporaryDirectory(prefix="vllm-weft-") as cache_root:
            specs = {}
            for variant, env in ((baseline, baseline_env), (WEFT_VARIANT, {})):
                caches = (
                    dict.fromkeys(_CACHE_VARIABLES, f"{cache_root}/{variant}")
                    if self.time_starts
                    else {}
                )
                specs[variant] = replace(spec, env=spec.env | env | caches)
            groups = [specs] if self.together else [dict([item]) for item in specs.items()]
            for group in groups:
                with self._start_engines(group, "cold start") as engines:
                    self._measure_workloads(engines)
                if self.time_starts:
                    with self._start_engines(group, "warm start"):
                        pass
        order = "wall time", "GPU time", "start"
        return sorted(self._results.values(), key=lambda result: order.index(result.section))

    def _report_progress(self, variants: Mapping[str, Any], description: object) -> None:
        num_steps = (len(self.workloads) + 1 + self.time_starts) * (1 if self.together else 2)
        self.progress(
            f"{' and '.join(variants)}: {description}", next(self._step_counter), num_steps
        )

    def _get_result(self, section: str, case: object, unit: str = "ms") -> BenchmarkResult:
        return self._results.setdefault(
            (section, str(case)), BenchmarkResult(section, str(case), unit, {})
        )

    @contextlib.contextmanager
    def _start_engines(
        self, specs: Mapping[str, EngineSpec], start_kind: str
    ) -> Iterator[dict[str, Engine]]:
        self._report_progress(specs, "starting")
        with contextlib.ExitStack() as stack:
            engines = {
                variant: stack.enter_context(Engine(spec)) for variant, spec in specs.items()
            }
            for variant, engine in engines.items():
                status = wait_until_ready(engine)
                if not self.together:
                    self.num_blocks.setdefault(variant, status["num_blocks"])
                if self.time_starts:
                    result = self._get_result("start", start_kind, "s")
                    result.samples[variant] = [status["seconds"]]
            yield engines

    def _measure_workloads(self, engines: Mapping[str, Engine]) -> None:
        for workload in self.workloads:
            self._report_progress(engines, workload)
            times = run_interleaved(engines, workload, self.num_rounds, self.machine.device)
            self._get_result("wall time", workload).samples.update(times)
        # Trace last: profiling permanently slows a process's kernel launches.
        for workload, (variant, engine) in itertools.product(self.workloads, engines.items()):
            is_traced = workload.num_requests <= _MAX_TRACED_REQUESTS and not workload.is_sampled
            if self.machine.device == "cuda" and is_traced:
                engine.call("call_worker", "start_trace")
                engine.call("measure_latency_ms", workload, 0)
                kernels = engine.call("call_worker", "stop_trace")
                self.kernels[str(workload)][variant] = kernels
                gpu_time_ms = sum(ms for _, ms in kernels.values())
                self._get_result("GPU time", workload).samples[variant] = [gpu_time_ms]
        if WEFT_VARIANT in engines:
            self._record_rewrites_and_roofline(engines[WEFT_VARIANT])

    def _record_rewrites_and_roofline(self, engine: Engine) -> None:
        for record in sorted(engine.report, key=lambda record: record["rewrites"] or 0):
            if record["rewrites"]:
                self.rewrites[record["pass"]] = record["rewrites"]
        if self.machine.device in ("cpu", "cuda"):
            roofline = Roofline(**engine.call("call_worker", "measure_roofline"))
            bounds = {
                str(workload): roofline.get_latency_ms(workload) for workload in self.workloads
            }
            for result in self._results.values():
                result.roofline = bounds.get(result.case)
