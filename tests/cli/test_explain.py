"""`explain`'s output and errors. tests/engine runs it on a real engine."""

import contextlib
import functools
import json
import math

import pytest

from tests.support import command
from tests.support.command import MARKUP
from vllm_weft.benchmark import accuracy, engine
from vllm_weft.cli import explain

invoke = functools.partial(command.invoke, "explain")


def create_record(rank, token_range, rewrites, skipped=None, **metrics):
    fields = {
        "rank": rank,
        "dp_rank": 0,
        "model": "backbone",
        "cached": False,
        "range": token_range,
    }
    outcome = {"rewrites": rewrites, "skipped": skipped, "left_alone": {}}
    return fields | {"pass": "sequence_parallel"} | outcome | metrics


SENT = {"bytes_per_token_before": 3000, "bytes_per_token_after": 2000}
COLLECTIVES = {"collectives_before": 7, "collectives_after": 14, "fused_steps": 7}
FUSED = {"pass": "fusion", "launches_saved": 6, "diffs": {f"-{MARKUP}\n+fused": 2}}
OVERLAP = {"overlapped_bytes_per_token": 1000, "sent_bytes_per_token": 2000, "chunks": 4}
REPORT = [
    record
    for rank in (0, 1)
    for record in (
        create_record(rank, [1, 15], 0, MARKUP),
        create_record(rank, [16, 99], 7, **SENT, **COLLECTIVES),
        create_record(rank, [16, 99], 3, **FUSED, left_alone={"it has a bias": 2}),
        create_record(rank, [16, 99], 1, **OVERLAP, **{"pass": "collective_overlap"}),
        create_record(rank, [1, 99], 0, "no FP8", **{"pass": "norm_fp8"}),
    )
]


class FakeEngine(contextlib.nullcontext):
    """A GPU engine whose logprobs are all -1, plus `error` in steps of `faulty_range` tokens."""

    report = REPORT
    max_model_len, max_step_tokens = 40, 99
    faulty_range, error = range(0), 0.0

    def __init__(self, spec, on_stage=None):
        super().__init__(self)
        self.specs.append(spec)
        self.steps = []

    def call(self, method, *args):
        return getattr(self, method)(*args)

    def describe_model(self):
        plugin = {"version": "1.2", "platform": "cuda", "kernels": "norms in Triton"}
        return {"plugin": plugin, "max_model_len": self.max_model_len, "is_fp32": False}

    def encode_text(self, text):
        return list(text.encode())

    def generate_answer(self, text, max_tokens):
        return self.generate([[3, 4]], 2, False)[0]

    def generate(self, prompts, max_tokens, ignore_eos):
        prefill, decode = min(sum(map(len, prompts)), self.max_step_tokens), len(prompts)
        self.steps += [(prefill, 1), (decode, max_tokens - 1)]
        first, later = (
            -1 + self.error if n in self.faulty_range else -1 for n in (prefill, decode)
        )
        return [
            {
                "answer": MARKUP,
                "prompt_tokens": len(prompt),
                "prompt_token_ids": prompt,
                "tokens": list(range(5, 5 + max_tokens)),
                "logprobs": [first] * len(prompt) + [later] * (max_tokens - 1),
            }
            for prompt in prompts
        ]

    def drain_step_counts(self):
        return self.steps

    def score_tokens(self, token_ids):
        assert len(token_ids) < self.max_model_len
        return [-1] * (len(token_ids) - 1), [True] * (len(token_ids) - 1)


@pytest.fixture
def engine_specs(monkeypatch):
    monkeypatch.setattr(FakeEngine, "specs", [], raising=False)
    for module in (explain, accuracy):
        monkeypatch.setattr(module, "Engine", FakeEngine)
    return FakeEngine.specs


def test_summary_gives_each_feature_once_with_its_gain_or_reason(engine_specs):
    output = " ".join(invoke("model").stdout.split())

    assert output.startswith("vllm-weft 1.2 on cuda Kernels: norms in Triton Accelerated")
    assert "sequence_parallel 16 to 99 tokens sent per token: 3.0 kB -> 2.0 kB (33% less)" in output
    assert "overlapped with compute: 1.0 kB of 2.0 kB sent per token, in 4 chunks" in output
    assert "Falls back to vLLM fusion 2 x it has a bias Not used norm_fp8 no FP8" in output
    assert "1 to 15" not in output
    assert "more collective call" not in output


def test_details_give_each_range_without_markup(engine_specs):
    flags = ["-tp", "2", "--max-model-len=64", "-cc.mode=3"]
    output = invoke(MARKUP, "--prompt", MARKUP, "--details", *flags).stdout

    assert engine_specs[0].flags == flags
    assert output.index("1 to 15 tokens, ranks 0, 1") < output.index("16 to 99 tokens, ranks 0, 1")
    assert "launches: 9 -> 3" in output
    assert "fusion, in 2 graphs" in output
    assert output.count(MARKUP) == 4


def test_explain_uses_dummy_weights_for_a_shape_and_enables_diffs(engine_specs):
    result = json.loads(invoke(" Qwen3-0.6B", "--layers", "2", "--diff", "--json").stdout)

    assert result["tokens"] == [5, 6]
    assert engine_specs[0].env == {"VLLM_WEFT_GRAPH_DIFF": "1"}
    assert {"--load-format=dummy", '--hf-overrides={"num_hidden_layers": 2}'} < {
        *engine_specs[0].flags
    }


@pytest.mark.parametrize(
    ("faulty_range", "error", "expected_failures"),
    [
        (range(1, 100), 0.1, []),
        (range(16, 100), 0.2, ["65 prompt tokens"]),
        (range(9, 16), math.nan, ["15 prompt tokens"]),
        (range(1, 2), -1, ["decode steps"]),
    ],
)
def test_check_fails_for_exactly_the_faulty_range(
    engine_specs, monkeypatch, faulty_range, error, expected_failures
):
    monkeypatch.setattr(FakeEngine, "faulty_range", faulty_range)
    monkeypatch.setattr(FakeEngine, "error", error)

    result = invoke("model", "--check", "--json")

    check = json.loads(result.stdout)["check"]
    assert [case["case"] for case in check["cases"] if not case["ok"]] == expected_failures
    assert result.exit_code == (not check["ok"]) == bool(expected_failures)
    assert (check["baseline"], engine_specs[1].env) == ("stock vLLM", {"VLLM_WEFT_DISABLE": "1"})
    assert ("MISMATCH" in invoke("model", "--check").stdout) == bool(expected_failures)


def test_check_fails_if_no_step_reaches_a_range(engine_specs, monkeypatch):
    monkeypatch.setattr(FakeEngine, "max_step_tokens", 15)

    result = invoke("model", "--check")

    assert result.exit_code == 1
    assert "No step reached sequence_parallel for 16 to 99 tokens" in result.stdout


@pytest.mark.parametrize("flags", [["--layers=2"], ["--load-format", "dummy"]])
def test_check_rejects_dummy_weights(engine_specs, flags):
    result = invoke("model", "--check", *flags)

    assert (result.exit_code, engine_specs) == (2, [])
    assert "dummy weights" in result.output


def test_an_engine_error_says_that_the_plugin_is_off():
    log = "vllm-weft is off and changes nothing: why.\nRuntimeError: Failed to infer device type\n"

    assert engine._extract_errors(log).splitlines() == log.splitlines()[::-1]


def test_pydantic_noise_is_removed_from_an_engine_error():
    log = (
        "pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig\n"
        "  Value error, too long. [type=value_error, input_value=ArgsKwargs(()), input_type=A]\n"
        "RuntimeError: Engine core initialization failed. See root cause above.\n"
    )

    assert engine._extract_errors(log) == "too long."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_WEFT_SP_MIN_TOKENS", MARKUP),
        ("VLLM_WEFT_PASSES", "all"),
        ("VLLM_WEFT_RANGES", "unknown=1-4"),
        ("VLLM_WEFT_BACKEND", "unknown"),
        ("VLLM_WEFT_BACKEND", "unknown=reference"),
        ("VLLM_CPU_KVCACHE_SPACE", "0.5"),
    ],
)
def test_invalid_setting_starts_no_engine(engine_specs, name, value):
    result = invoke("model", **{name: value})

    assert (result.exit_code, engine_specs) == (2, [])
    assert f"{name}={value!r}" in result.output


def test_unknown_vllm_flag_is_reported():
    result = invoke("model", "--tensor-parallel-sighs", "2")

    assert result.exit_code == 2
    assert "unrecognized arguments: --tensor-parallel-sighs" in result.output
