"""Sequence parallelism through real CPU engines, in fp32. `-m matrix` runs the long list."""

import functools
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm.config import CompilationConfig

from tests.support import models, vision
from tests.support.engine import (
    NUM_OUTPUT_TOKENS,
    SMALL_ENGINE,
    format_flags,
    generate,
    run_engine,
    serve,
    start_engine_process,
)
from tests.support.models import assert_matches_transformers

pytestmark = pytest.mark.slow

SP = "sequence_parallel"
NUM_LAYERS, BYTES_PER_TOKEN = 3, 192 * 4
PROMPTS = models.random_prompts(1, 3, 5, 15, 16, 41)
job = functools.partial(generate, prompts=PROMPTS)
# As vLLM splits graphs on a GPU.
SPLIT = {"splitting_ops": [*CompilationConfig._attention_ops, "vllm::unified_kv_cache_update"]}
ALL_TOKEN_COUNTS = {"VLLM_WEFT_SP_MIN_TOKENS": "1"}
MIN_16_TOKENS = {"VLLM_WEFT_SP_MIN_TOKENS": "16", "VLLM_WEFT_VERIFY_MEMORY": "on"}


def get_before_after(record, metric):
    return record[f"{metric}_before"], record[f"{metric}_after"]


def normalize_report(report):
    return sorted(json.dumps(record | {"cached": None}) for record in report)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def start_engine(get_tiny_model, cache):
    arguments = {"tensor_parallel_size": 2, "compilation_config": SPLIT}
    return functools.partial(
        run_engine, get_tiny_model("qwen3_moe"), job, env=MIN_16_TOKENS, cache=cache, **arguments
    )


@pytest.fixture(scope="module")
def cold_run(start_engine):
    return start_engine()


def test_tokens_equal_transformers_below_and_above_the_threshold(get_tiny_model, cold_run):
    assert_matches_transformers(get_tiny_model("qwen3_moe"), PROMPTS, cold_run.result)
    for rank in (0, 1):
        below, above = (
            cold_run.report.get_record(SP, 15, rank),
            cold_run.report.get_record(SP, 16, rank),
        )
        assert (below["range"], above["range"]) == ([1, 15], [16, 256])
        assert (below["rewrites"], below["skipped"]) == (0, "it runs for 16 or more tokens")
        # The two middle subgraphs are identical, and compiled once.
        assert (above["rewrites"], above["skipped"]) == (1 + 2 * NUM_LAYERS, None)
        assert get_before_after(above, "bytes_per_token") == (
            7 * BYTES_PER_TOKEN,
            7 * BYTES_PER_TOKEN,
        )
    assert "sequence_parallel for 16 to 256 tokens" in cold_run.log


def test_peak_estimate_matches_measurement_on_a_moe_model(cold_run):
    record = cold_run.report.get_record("peak_memory", 256)

    assert record["peak_bytes_after"] == pytest.approx(record["peak_bytes_measured"], rel=0.05)
    assert record["peak_bytes_after"] <= record["peak_bytes_before"]
    assert not record["left_alone"]


def test_warm_start_compiles_nothing_and_gives_the_same_report(cold_run, start_engine):
    warm_run = start_engine()

    assert warm_run.result == cold_run.result
    assert "Compiling a graph" in cold_run.log
    assert "Compiling a graph" not in warm_run.log
    assert (
        cold_run.report.get_record(SP, 16)["cached"],
        warm_run.report.get_record(SP, 16)["cached"],
    ) == (
        False,
        True,
    )
    assert normalize_report(warm_run.report) == normalize_report(cold_run.report)


@pytest.mark.matrix
def test_explain_with_a_changed_setting_compiles_again(get_tiny_model, cold_run, cache, tmp_path):
    arguments = SMALL_ENGINE | {"compilation_config": json.dumps(SPLIT)}
    command = [
        sys.executable,
        "-m",
        "vllm_weft.cli",
        "explain",
        str(get_tiny_model("qwen3_moe")),
        "-tp",
        "2",
    ]
    command += [
        "--json",
        "--diff",
        "--prompt",
        "a prompt of 21 tokens",
        "--max-tokens",
        "3",
        *format_flags(arguments),
    ]
    env = MIN_16_TOKENS | {"VLLM_WEFT_VERIFY_MEMORY": "off"}
    with start_engine_process(command, tmp_path, env, cache) as process:
        assert process.wait() == 0, (tmp_path / "log").read_text()
    result = json.loads((tmp_path / "log").read_text())

    completion = models.Completion(result["tokens"], result["logprobs"][-3:])
    assert_matches_transformers(
        get_tiny_model("qwen3_moe"), [list(result["prompt"].encode())], [completion]
    )
    records = [record for record in result["report"] if (record["pass"], record["rank"]) == (SP, 0)]
    assert [(record["rewrites"], record["cached"]) for record in records] == [
        (0, False),
        (7, False),
    ]
    changes = "\n".join(records[1]["diffs"]).splitlines()
    assert any(change[0] == "-" and "vllm.all_reduce" in change for change in changes)
    assert any(change[0] == "+" and "weft.reduce_scatter" in change for change in changes)


def check_served(model, *options, world_size=4, **arguments):
    with serve(
        model, "-dp", "2", "-tp", "2", "--enable-expert-parallel", *options, **arguments
    ) as server:
        # One data-parallel rank is idle; then both work, on uneven batches.
        sequential = [server.complete(prompt, dp_rank=0) for prompt in PROMPTS]
        with ThreadPoolExecutor() as pool:
            concurrent = list(pool.map(server.complete, PROMPTS, [0, 1, 0, 0, 0, 1]))
        report = server.report
    assert_matches_transformers(model, PROMPTS * 2, sequential + concurrent)
    for rank in range(world_size):
        record = report.get_record(SP, 16, rank)
        # Each layer: an all-reduce and an all-gather, then a reduce-scatter and an all-gather.
        assert get_before_after(record, "bytes_per_token") == (
            BYTES_PER_TOKEN + NUM_LAYERS * BYTES_PER_TOKEN * 3 // 2,
            BYTES_PER_TOKEN + NUM_LAYERS * BYTES_PER_TOKEN,
        )
    return report


@pytest.mark.matrix
def test_served_with_data_and_expert_parallel_cold_and_warm(get_tiny_model, tmp_path):
    env = {"VLLM_WEFT_SP_MIN_TOKENS": "16"}
    cold_run, warm_run = (
        check_served(get_tiny_model("qwen3_moe"), env=env, cache=tmp_path) for _ in range(2)
    )

    assert cold_run.get_record(SP, 15)["rewrites"] == 0
    assert (cold_run.get_record(SP, 16)["cached"], warm_run.get_record(SP, 16)["cached"]) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    "family", ["qwen3_moe", pytest.param("granitemoe", marks=pytest.mark.matrix)]
)
def test_served_with_split_graphs_and_default_settings(get_tiny_model, family):
    check_served(get_tiny_model(family), f"--compilation-config={json.dumps(SPLIT)}")


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "tp_size", "arguments"),
    [
        ("qwen3", 2, {"compilation_config": SPLIT | {"compile_sizes": [1, 3]}}),
        ("qwen3", 3, {}),
        ("qwen3_moe", 3, {"compilation_config": SPLIT, "enable_expert_parallel": True}),
        ("qwen3_moe", 4, {}),
        ("mixtral", 2, {"compilation_config": SPLIT}),
        ("granitemoe", 2, {"compilation_config": SPLIT}),
        ("qwen2_moe", 2, {"compilation_config": SPLIT}),
        ("gemma3_text", 2, {"compilation_config": SPLIT}),
        ("llama", 2, {"compilation_config": SPLIT, "model_impl": "transformers"}),
    ],
)
def test_model_families_match_transformers(get_tiny_model, family, tp_size, arguments):
    run = run_engine(
        get_tiny_model(family), job, env=ALL_TOKEN_COUNTS, tensor_parallel_size=tp_size, **arguments
    )

    assert_matches_transformers(get_tiny_model(family), PROMPTS, run.result)
    records = [record for record in run.report if record["pass"] == SP]
    assert len(records) >= tp_size
    for record in records:
        before, after = get_before_after(record, "bytes_per_token")
        assert record["rewrites"] >= 2 * NUM_LAYERS, record
        assert after <= before


@pytest.mark.matrix
def test_an_image_with_deepstack_embeddings(tmp_path):
    model = vision.save_tiny_vision_model(tmp_path)
    prompts = [
        vision.create_image_prompt(32, 32),
        vision.create_image_prompt(64, 32),
        vision.create_image_prompt(96, 96),
    ]
    run = run_engine(
        model,
        functools.partial(generate, prompts=prompts),
        env=ALL_TOKEN_COUNTS,
        tensor_parallel_size=2,
        compilation_config=SPLIT,
        skip_tokenizer_init=False,
        limit_mm_per_prompt={"image": 1, "video": 0},
    )

    for prompt, completion in zip(prompts, run.result, strict=True):
        models.assert_completions_match(
            completion, vision.generate_with_transformers(model, prompt, NUM_OUTPUT_TOKENS)
        )
    record = run.report.get_record(SP, 5)
    assert (record["rewrites"], *get_before_after(record, "bytes_per_token")) == (
        6,
        6 * BYTES_PER_TOKEN,
        6 * BYTES_PER_TOKEN,
    )


@pytest.mark.matrix
def test_pipeline_parallel(get_tiny_model):
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    run = run_engine(
        get_tiny_model("qwen3"), job, env=ALL_TOKEN_COUNTS, compilation_config=SPLIT, **sizes
    )

    assert_matches_transformers(get_tiny_model("qwen3"), PROMPTS, run.result)
    first, last = run.report.get_record(SP, 5, rank=0), run.report.get_record(SP, 5, rank=2)
    assert "would send more bytes" in first["skipped"]
    assert (last["rewrites"], last["left_alone"]) == (2, {})


@pytest.mark.matrix
def test_aux_hidden_states_match_the_unsharded_model(get_tiny_model):
    overrides = {"Qwen3MoeForCausalLM": "tests.support.aux_hidden_states:Qwen3MoeWithAuxStates"}
    arguments = {
        "tensor_parallel_size": 2,
        "compilation_config": SPLIT,
        "model_class_overrides": overrides,
    }
    enabled, disabled = (
        run_engine(get_tiny_model("qwen3_moe"), job, env=env, **arguments)
        for env in (ALL_TOKEN_COUNTS, {"VLLM_WEFT_PASSES": "none"})
    )

    for completions in zip(enabled.result, disabled.result, strict=True):
        models.assert_completions_match(*completions)
    before, after = get_before_after(enabled.report.get_record(SP, 5), "bytes_per_token")
    assert enabled.report.get_record(SP, 5)["rewrites"] >= 2 * (NUM_LAYERS - 1) - 1
    assert after <= before
    assert disabled.report.get_record(SP, 5)["skipped"] == "turned off by VLLM_WEFT_PASSES"


@pytest.mark.matrix
@pytest.mark.parametrize(
    "env",
    [{"VLLM_USE_AOT_COMPILE": "0", "VLLM_USE_LAYERNAME": "0"}, {"VLLM_USE_MEGA_AOT_ARTIFACT": "0"}],
)
def test_warm_start_with_other_aot_compile_settings(get_tiny_model, start_engine, env, tmp_path):
    cold_run, warm_run = (
        start_engine(env=ALL_TOKEN_COUNTS | env, cache=tmp_path) for _ in range(2)
    )

    assert_matches_transformers(
        get_tiny_model("qwen3_moe"), PROMPTS * 2, cold_run.result + warm_run.result
    )
    assert (
        warm_run.report.get_record(SP, 5)["rewrites"],
        warm_run.report.get_record(SP, 5)["cached"],
    ) == (7, True)
    assert normalize_report(warm_run.report) == normalize_report(cold_run.report)
