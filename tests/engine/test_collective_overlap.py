"""The overlap through real CPU engines, in fp32. `-m matrix` runs the long list."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.test_sequence_parallel import BYTES_PER_TOKEN, NUM_LAYERS, SPLIT
from tests.support import models
from tests.support.engine import generate, run_engine, serve
from tests.support.models import assert_matches_transformers

pytestmark = pytest.mark.slow

OVERLAP = "collective_overlap"
PROMPTS = models.random_prompts(1, 3, 15, 16, 17, 41)
MIN_16_TOKENS = {"VLLM_WEFT_OVERLAP_MIN_TOKENS": "16"}
SEQUENCE_PARALLEL = {"VLLM_WEFT_SP_MIN_TOKENS": "16"}
RECORDER = {"worker_extension_cls": "tests.support.overlap_recorder.OverlapRecorder"}


def generate_and_record(llm):
    llm.collective_rpc("pop_starts")
    return generate(llm, PROMPTS), llm.collective_rpc("pop_starts")


def check_engine(model, tp_size=2, env=None, **arguments):
    run = run_engine(
        model,
        generate_and_record,
        env=MIN_16_TOKENS | (env or {}),
        tensor_parallel_size=tp_size,
        **RECORDER | arguments,
    )
    completions, (starts, *other_starts) = run.result

    assert_matches_transformers(model, PROMPTS, completions)
    assert run.report.get_record(OVERLAP, 15)["skipped"] == "it runs for 16 or more tokens"
    record = run.report.get_record(OVERLAP, 16)
    assert record["rewrites"] >= 2 * NUM_LAYERS, record
    # Three prompts reach the threshold. Inductor has kept the order, which all ranks share.
    assert len(starts) == 3 * record["rewrites"] * record["chunks"]
    assert other_starts == [starts] * (tp_size - 1)
    assert sum(not start["num_in_flight"] for start in starts) <= 3 * record["rewrites"]
    peak = run.report.get_record("peak_memory", 256)
    # The estimate omits the MoE workspace, which shrinks by more than a chunk's hidden states.
    is_moe = "moe" in models.load_model(model).config.model_type
    chunk_bytes = 256 // record["chunks"] * BYTES_PER_TOKEN
    assert peak["peak_bytes_after"] <= peak["peak_bytes_before"] + is_moe * chunk_bytes, peak
    return record


def test_tokens_equal_transformers_below_and_above_the_threshold(tmp_path):
    record = check_engine(models.save_tiny_model("granitemoe", tmp_path, num_key_value_heads=4))

    assert (record["rewrites"], record["left_alone"]) == (1 + 2 * NUM_LAYERS, {})
    assert record["overlapped_bytes_per_token"] == record["sent_bytes_per_token"]
    # QKV, the output projection, the router and the experts.
    assert record["chunked_matmuls"] == 4 * NUM_LAYERS


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "tp_size", "env", "arguments"),
    [
        ("qwen3", 3, {}, {"compilation_config": SPLIT | {"compile_sizes": [17]}}),
        ("qwen3_moe", 2, SEQUENCE_PARALLEL, {"compilation_config": SPLIT}),
        ("qwen3_moe", 2, {"VLLM_USE_LAYERNAME": "0"}, {"enable_expert_parallel": True}),
        ("qwen2_moe", 2, {}, {"compilation_config": SPLIT}),
        ("gemma3_text", 2, SEQUENCE_PARALLEL, {}),
        ("llama", 2, {}, {"compilation_config": SPLIT, "model_impl": "transformers"}),
    ],
)
def test_model_families_match_transformers(get_tiny_model, family, tp_size, env, arguments):
    check_engine(get_tiny_model(family), tp_size, env, **arguments)


@pytest.mark.matrix
def test_warm_start_runs_the_same_collectives(get_tiny_model, tmp_path):
    cold, warm = (check_engine(get_tiny_model("qwen3_moe"), cache=tmp_path) for _ in range(2))

    assert warm == cold | {"cached": True}


@pytest.mark.matrix
def test_data_parallel_ranks_in_different_compile_ranges(get_tiny_model):
    model = get_tiny_model("qwen3_moe")
    options = "-dp", "2", "-tp", "2", "-ep", f"--compilation-config={json.dumps(SPLIT)}"
    with serve(model, *options, env=MIN_16_TOKENS) as server:
        # One data-parallel rank is idle; then one is below the threshold and one above it.
        completions = [server.complete(prompt, dp_rank=0) for prompt in PROMPTS]
        with ThreadPoolExecutor() as pool:
            completions += pool.map(server.complete, PROMPTS, [0, 0, 0, 1, 1, 1])
        report = server.report

    assert_matches_transformers(model, PROMPTS * 2, completions)
    for rank in range(4):
        record = report.get_record(OVERLAP, 16, rank)
        assert record["rewrites"] >= 2 * NUM_LAYERS, record
        assert "other data-parallel ranks" in "".join(record["left_alone"])
