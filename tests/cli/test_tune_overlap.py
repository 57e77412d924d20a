"""`tune` for the overlap, on engines whose latency follows their settings."""

import contextlib

import pytest

from vllm_weft import settings
from vllm_weft.benchmark import tuning, workloads
from vllm_weft.benchmark.engine import EngineSpec
from vllm_weft.benchmark.machine import Machine
from vllm_weft.selection.features.collectives import SINGLE_RANK_REASON

SPEEDUPS = {
    "sequence_parallel": {4: 0.8, 64: 1.1, 512: 1.1},
    tuning.OVERLAP: {4: 0.5, 64: 0.9, 512: 1.4},
}


class FakeEngine(contextlib.nullcontext):
    start_time = 0

    def __init__(self, spec, tp_size):
        super().__init__(self)
        choices = settings.PASSES.parse(spec.env[settings.PASSES.name])
        self.active = [name for name in SPEEDUPS if choices.get(name) and tp_size > 1]
        skipped = SINGLE_RANK_REASON if tp_size == 1 else None
        self.report = [
            {"pass": name, "range": [1, 512], "rewrites": name in self.active, "skipped": skipped}
            for name in SPEEDUPS
        ]

    def call(self, method, *args):
        if method != "measure_latency_ms":
            return {"ready_time": 9, "num_blocks": 64, "is_dummy": False}
        latency = 100
        for name in self.active:
            latency /= SPEEDUPS[name][args[0].num_requests * args[0].input_len]
        return latency


@pytest.fixture
def run_tuner(monkeypatch):
    def run(tp_size):
        engines = []

        def start_engine(spec):
            engines.append(FakeEngine(spec, tp_size))
            return engines[-1]

        monkeypatch.setattr(tuning, "Engine", start_engine)
        monkeypatch.setattr(workloads.time, "sleep", lambda seconds: None)
        tuner = tuning.Tuner(Machine("cpu", "cpu", "", {}), [4, 64, 512], 3, lambda *_: None)
        return tuner.run(EngineSpec("model", []), []), [engine.active for engine in engines]

    return run


def test_tune_finds_the_overlap_threshold_after_the_other_passes(run_tuner):
    results, active_passes = run_tuner(tp_size=2)

    variables = tuning.recommend_settings(results)
    assert variables[settings.OVERLAP_MIN_TOKENS.name] == "512"
    assert variables[settings.SP_MIN_TOKENS.name] == "64"
    assert active_passes == [["sequence_parallel"], [], list(SPEEDUPS), ["sequence_parallel"]]


def test_tune_starts_no_engine_for_the_overlap_on_one_rank(run_tuner):
    results, active_passes = run_tuner(tp_size=1)

    assert (results[-1].name, results[-1].skip_reason) == (tuning.OVERLAP, SINGLE_RANK_REASON)
    assert len(active_passes) == 1
