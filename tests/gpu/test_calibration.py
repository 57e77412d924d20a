"""Calibration in GPU engines, with an injected timer and injected faults."""

import json
import os
import re

import pytest

from tests.gpu import support
from tests.gpu.test_engines import EXPERTS, LONG, NUM_LAYERS, SHAPE
from tests.support import models
from tests.support.engine import generate, generate_batch, run_engine
from vllm_weft.benchmark.process import EngineError

pytestmark = pytest.mark.gpu

ENGINE = support.GPU_ENGINE | {
    "worker_extension_cls": "tests.support.injected_timer.InjectedTimer",
    "compilation_config": support.create_compilation_config(1, 2, 4, 8),
    "max_model_len": 320,
    "max_num_batched_tokens": 320,
}
ENV = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WEFT_PLAN": "auto"}
PROMPTS = models.random_prompts(1, 5, 20)
STEP_SIZES = 1, 2, 4, 8, LONG
LAUNCHED_KERNELS = {
    name: support.KERNEL_OF_PASS[name]
    for name in ("attention_prologue", "decode_attention", "moe_decode", "moe_prefill")
}


def create_env(*rules, **env):
    return ENV | {"TEST_SPEEDUPS": json.dumps(rules)} | env


@pytest.fixture
def moe_model(tmp_path):
    return models.save_tiny_model("qwen3_moe", tmp_path / "model", **SHAPE | EXPERTS)


def trace_steps(llm):
    """For each step size, the launches of each kernel in one step of that size."""

    def trace(num_requests, prompt_length, new_tokens):
        llm.collective_rpc("start_trace")
        generate_batch(llm, models.random_prompts(*[prompt_length] * num_requests), new_tokens)
        return {name: launches[0] for name, launches in llm.collective_rpc("stop_trace")[0].items()}

    if not os.environ.get("VLLM_WEFT_DISABLE"):
        # At most one of the allocator's small segments, for the kernels' own buffers.
        assert llm.collective_rpc("get_retained_bytes")[0] <= 2 << 20
    traces = {LONG: trace(1, LONG, 1)}
    for size in STEP_SIZES[:-1]:
        prefill, both = trace(size, 9, 1), trace(size, 9, 2)
        traces[size] = {name: count - prefill.get(name, 0) for name, count in both.items()}
    return traces, generate(llm, PROMPTS), llm.collective_rpc("describe_calibration")[0]


def count_reported_rewrites(report, name, num_tokens):
    records = (record for record in report if record["pass"] == name)
    return sum(
        record["rewrites"]
        for record in records
        if record["range"][0] <= num_tokens <= record["range"][1]
    )


def assert_trace_equals_report(run):
    for size, trace in run.result[0].items():
        for name, kernel in LAUNCHED_KERNELS.items():
            # A layer has two grouped matmuls.
            expected = count_reported_rewrites(run.report, name, size) * (
                1 + (name == "moe_prefill")
            )
            assert trace.get(kernel, 0) == expected, (name, size, trace)


def test_plan_follows_the_timings_and_a_warm_start_repeats_none(moe_model, tmp_path):
    rules = [
        {"feature": "moe_decode", "tokens": [4], "speedup": 0.8},
        {"feature": "decode_attention", "tokens": [1], "speedup": 0.9},
        {"feature": "attention_prologue", "speedup": 0.75},
        {"feature": "few_token_linear", "shape": "512 x 256", "tokens": [4, 8], "speedup": 0.68},
        {"feature": "few_token_linear", "shape": "256 x 256", "speedup": 0.5},
        {"speedup": 1.5},
    ]
    options = ENGINE | {"cache": tmp_path / "cache", "async_scheduling": False}
    cold = run_engine(
        moe_model, trace_steps, env=create_env(*rules, TEST_RUNS_TIMER="1"), **options
    )
    warm = run_engine(moe_model, trace_steps, env=create_env({"speedup": 0.1}), **options)

    for run in (cold, warm):
        assert_trace_equals_report(run)
        active = {
            name: [size for size in STEP_SIZES if count_reported_rewrites(run.report, name, size)]
            for name in LAUNCHED_KERNELS
        }
        assert active == {
            "attention_prologue": [],
            "decode_attention": [2, 4, 8],
            "moe_decode": [1, 2],
            "moe_prefill": [LONG],
        }
        assert "0.75x" in run.report.get_record("attention_prologue", 1)["skipped"]
        # The router always runs on the kernel, QKV up to two tokens, and the output never.
        launches = [run.result[0][size]["_norm_linear"] for size in (1, 2, 4, 8)]
        assert launches == [2 * NUM_LAYERS] * 2 + [NUM_LAYERS] * 2
        record = run.report.get_record("few_token_linear", 1)
        assert sorted(re.findall(r"[\d.]+x", "".join(record["left_alone"]))) == ["0.50x", "0.68x"]
    assert "0.75x" in cold.log and "is calibrating" in cold.log
    assert cold.result[2]["num_measurements"] > 0 == warm.result[2]["num_measurements"]
    assert warm.report.get_record("few_token_linear", 1)["cached"]
    assert (cold.result[1], cold.result[2]["plan"]) == (warm.result[1], warm.result[2]["plan"])


def test_faster_launch_configuration_is_chosen_and_can_be_pinned(tmp_path):
    model = models.save_tiny_model("qwen3", tmp_path / "model", **SHAPE)
    rules = {"variant": "32 rows", "speedup": 1.6}, {"speedup": 1.2}

    def read_tensor_core_config(llm):
        from vllm_weft.ops.backends.triton import tiling

        completions = generate_batch(llm, models.random_prompts(*[2] * 8), 3)
        config = tiling.get_tensor_core_config(2304, 256, 8, 2)
        return config.BLOCK_N, completions, llm.collective_rpc("describe_calibration")[0]

    cache = tmp_path / "cache"
    timed = run_engine(
        model, read_tensor_core_config, env=create_env(*rules), cache=cache, **ENGINE
    )
    (path,) = cache.glob("weft/*/plan.json")
    env = create_env(VLLM_WEFT_PLAN=str(path))
    pinned = run_engine(model, read_tensor_core_config, env=env, **ENGINE)

    assert str(path) in timed.log
    assert timed.result[:2] == pinned.result[:2] and timed.result[0] == 32
    assert pinned.result[2] == {"plan": timed.result[2]["plan"], "num_measurements": 0}


def test_faulty_kernels_cost_one_start_and_then_stock_tokens_are_served(moe_model, tmp_path):
    faults = {
        "_route": "compile",
        "_norm_linear": "wrong",
        "_rms_norm": "wrong",
        "_attention_prologue": "compile",
        "_attend_kv_splits": "kill",
    }
    env = create_env({"speedup": 2}, TEST_FAULTS=json.dumps(faults))
    options = ENGINE | {"cache": tmp_path / "cache", "async_scheduling": False}

    with pytest.raises(EngineError, match="status -9"):
        run_engine(moe_model, trace_steps, env=env, **options)
    actual, stock = support.run_with_and_without_plugin(
        lambda variant: run_engine(moe_model, trace_steps, env=env | variant, **options)
    )

    assert actual.result[1] == stock.result[1]
    assert not any(faults.keys() & trace.keys() for trace in actual.result[0].values())
    for name, cause in {
        "moe_decode": "PTXASError",
        "moe_prefill": "PTXASError",
        "attention_prologue": "PTXASError",
        "few_token_linear": "differs from the reference",
        "fused_add_rms_norm": "differs from the reference",
        "decode_attention": "a start ended while calibrating decode_attention",
    }.items():
        assert cause in actual.report.get_record(name, 1)["skipped"]
        assert re.search(f"leaves {name} to vLLM: .*{cause}", actual.log)


@pytest.mark.num_gpus(2)
def test_ranks_that_measure_different_times_adopt_one_plan(tmp_path):
    shape = SHAPE | EXPERTS | {"num_key_value_heads": 2, "max_position_embeddings": 1024}
    model = models.save_tiny_model("qwen3_moe", tmp_path, **shape)
    rules = [
        {"feature": "moe_decode", "rank": 1, "tokens": [2, 4], "speedup": 0.8},
        {"feature": "decode_attention", "rank": 0, "speedup": 0.9},
        {"feature": "collective_overlap", "variant": "2 chunks", "speedup": 1.3},
        {"feature": "moe_prefill", "speedup": 0.5},
        {"speedup": 1.15},
    ]
    prompts = models.random_prompts(3, 520)

    def generate_and_describe(llm):
        llm.collective_rpc("pop_starts")
        completions = generate(llm, prompts, 2)
        return completions, *map(llm.collective_rpc, ("describe_calibration", "pop_starts"))

    limits = {"max_model_len": 530, "max_num_batched_tokens": 1022}
    options = ENGINE | limits | {"tensor_parallel_size": 2, "disable_custom_all_reduce": True}
    env = create_env(*rules, TEST_RUNS_TIMER="1")
    run = run_engine(model, generate_and_describe, env=env, **options)

    completions, (first, second), starts = run.result
    assert first == second
    for rank in range(2):
        assert run.report.get_record("moe_decode", 1, rank)["range"] == [1, 1]
        assert "0.90x" in run.report.get_record("decode_attention", 1, rank)["skipped"]
        record = run.report.get_record("collective_overlap", 520, rank)
        assert (record["range"], record["chunks"]) == ([512, 1022], 2)
        assert len(starts[rank]) == 2 * record["rewrites"] > 0
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = models.compute_logprobs(model, prompt, completion.tokens)
        for row, token, logprob in zip(
            expected, completion.tokens, completion.logprobs, strict=True
        ):
            assert abs(row[token] - logprob) < 0.1
