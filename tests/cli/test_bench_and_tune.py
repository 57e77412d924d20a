"""`bench` and `tune`, on fake engines with fixed latencies. No assertion depends on the clock."""

import contextlib
import json
import re
import shlex

import pytest

from tests.support.command import MARKUP, invoke
from vllm_weft import settings
from vllm_weft.benchmark import models, tuning, workloads
from vllm_weft.benchmark.machine import Machine
from vllm_weft.benchmark.roofline import Roofline
from vllm_weft.benchmark.workloads import Workload

SP = "sequence_parallel"


class FakeEngine(contextlib.AbstractContextManager):
    """Takes 100 ms per workload; with the pass enabled, 100 / `speedups[num_tokens]` ms."""

    start_time = 0

    def __init__(self, spec, speedups):
        self.spec, self.speedups = spec, speedups
        passes = spec.env.get(settings.PASSES.name, "")
        self.is_enabled = passes != "none" and f"-{SP}" not in passes
        self.is_enabled &= settings.DISABLE.name not in spec.env
        self.report = [
            {"pass": SP, "range": [1, 4096], "rewrites": 7 * self.is_enabled, "skipped": None},
            {"pass": "norm_fp8", "range": [1, 4096], "rewrites": 0, "skipped": MARKUP},
        ]

    def call(self, method, *args):
        if method == "measure_latency_ms":
            workload, seed = args
            speedup = (
                self.speedups[workload.num_requests * workload.input_len] if self.is_enabled else 1
            )
            return 100 / (speedup[seed % len(speedup)] if isinstance(speedup, list) else speedup)
        status = {"ready_time": 9, "num_blocks": 64, "is_dummy": False}
        return (
            status
            if method == "get_status"
            else {"bytes_per_us": 1, "flops_per_us": 1, "dense_bytes": 1e4}
        )

    def __exit__(self, *_):
        pass


@pytest.fixture
def speedups(monkeypatch):
    table = {}
    for module in (models, tuning):
        monkeypatch.setattr(module, "Engine", lambda spec: FakeEngine(spec, table))
    monkeypatch.setattr(workloads.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(Machine, "detect", lambda: Machine("cpu", "cpu", "a machine", {}))
    return table


@pytest.mark.parametrize("mode", ["--together", "--starts"])
def test_bench_reports_speedup_spread_roofline_and_rewrites(speedups, mode):
    speedups[8] = [1, 2, 4]

    result = invoke("bench", "model", "model", "--load= 2 X 4 + 3", "--rounds=3", "--json", mode)

    output = json.loads(result.stdout)
    row, *starts = output["rows"]
    assert (row["case"], row["median"]) == ("batch 2, 4 + 3", {"reference": 100, "weft": 50})
    assert (row["speedup"], row["share_of_limit"]) == (2, 30 / 50)
    assert row["spread"] == {"reference": 0, "weft": (75 - 37.5) / 2 / 50}
    assert output["rewrites"] == {SP: 7}
    assert [start["case"] for start in starts] == ["cold start", "warm start"] * (
        mode == "--starts"
    )


@pytest.mark.parametrize(
    ("platform", "measured", "expected"),
    [
        ("cpu build", 1.25, "1.25x stock"),
        ("cpu build", 0.8, "0.80x stock"),
        ("cpu build", [0.9, 1.05, 1.2], "1.05x stock, within noise"),
        ("cpu build", [20, 100, 200], "too noisy"),
        ("cpu", 15, "no alternative"),
    ],
)
def test_bench_claims_only_a_stable_speedup_over_an_alternative(
    speedups, monkeypatch, tmp_path, platform, measured, expected
):
    speedups[8] = measured
    monkeypatch.setattr(Machine, "detect", lambda: Machine(platform, "cpu", "a machine", {}))

    result = invoke(
        "bench", "model", "m", "--load=1x8+1", "--rounds=3", f"--chart={tmp_path}/c.svg"
    )

    assert re.search(f"{expected}(?!,)", result.stdout)
    for text in (result.stdout, (tmp_path / "c.svg").read_text()):
        assert re.findall(r"\d+\.\d\dx", text) == re.findall(r"\d+\.\d\dx", expected)


def test_bench_does_not_parse_names_as_markup(speedups, tmp_path):
    speedups[8] = 1.25

    result = invoke("bench", "model", MARKUP, "--load=1x8+1", f"--chart={tmp_path}/chart.SVG")

    for text in (result.stdout, (tmp_path / "chart.SVG").read_text()):
        assert f"{MARKUP} on a machine" in text


def test_bench_times_a_real_op_against_its_baselines():
    result = invoke("bench", "ops", "NPU-add-rms-norm-bias", "--tokens=2", "--rounds=2", "--json")

    (row,) = json.loads(result.stdout)["rows"]
    assert {"weft", "inductor"} < set(row["samples"])
    assert all(len(times) == 2 and min(times) > 0 for times in row["samples"].values())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench model m --load 4x0+1", "REQUESTSxPROMPT+NEW"),
        ("bench model m --chart chart.txt", "must end in"),
        ("bench model m --chart no/such/chart.png", "not a writable directory"),
        ("bench model -tp 2 m", "put the model before"),
        ("bench ops --tokens 1,many", "positive integers"),
        ("bench ops nothing", "'nothing' is not one of"),
        ("tune m --pass nothing", "'nothing' is not one of"),
    ],
)
def test_invalid_arguments_are_rejected_before_timing(speedups, arguments, cause):
    result = invoke(*arguments.split())

    assert result.exit_code == 2
    assert cause in result.output


@pytest.mark.parametrize(
    ("measured", "expected"),
    [
        ([0.8, 0.9, 1.1, 1.2], {"SP_MIN_TOKENS": "64", "PASSES": f"+{SP}"}),
        (
            [0.8, 1.3, 1.1, 0.7],
            {"SP_MIN_TOKENS": "8", "PASSES": f"+{SP}", "RANGES": f"{SP}=1-64"},
        ),
        ([1.0, 1.2, 0.98, 1.2], {"SP_MIN_TOKENS": "1", "PASSES": f"+{SP}"}),
        ([0.9, 0.9, 1.0, 0.8], {"PASSES": f"-{SP}"}),
        ([1.005, [0.5, 1.5, 2], 1.0, 1.0], {}),
    ],
)
def test_tune_prints_valid_export_lines(speedups, monkeypatch, measured, expected):
    speedups.update(zip((1, 8, 64, 512), measured, strict=True))

    output = invoke("tune", "model", "--tokens", "512, 64 8,1").stdout

    exports = [shlex.split(line)[1] for line in output.splitlines() if line.startswith("export ")]
    variables = dict(export.split("=", 1) for export in exports)
    assert variables == {settings.PREFIX + name: value for name, value in expected.items()}
    assert f"not timed: {MARKUP}" in output
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings.validate()


def test_roofline_is_memory_bound_for_decode_and_compute_bound_for_prefill():
    roofline = Roofline(
        bytes_per_us=10,
        flops_per_us=100,
        expert_bytes=8e4,
        expert_numel=4e4,
        active_expert_fraction=0.25,
    )

    assert roofline.get_latency_ms(Workload(1, 1, 3)) == 3 * 2
    assert roofline.get_latency_ms(Workload(2, 1, 1)) == 8 * (1 - 0.75**2)
    assert roofline.get_latency_ms(Workload(1, 1000, 1)) == 200


@pytest.mark.matrix
def test_bench_and_tune_on_real_engines(tmp_path):
    from tests.support.models import save_tiny_model

    model = str(save_tiny_model("qwen3", tmp_path))
    bench = invoke("bench", "model", model, "--load=2x8+2", "--rounds=2", "--together", "--json")
    tune = invoke(
        "tune", model, "-tp", "2", "--tokens=2,64", "--rounds=2", f"--pass={SP}", "--json"
    )

    assert json.loads(bench.stdout)["rewrites"]["attention_prologue"] == 3
    (verdict,) = json.loads(tune.stdout)["passes"]
    assert [trial["tokens"] for trial in verdict["trials"]] == [2, 64]
