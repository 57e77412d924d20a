"""MLA, gated delta net and Gemma 4 models through real engines, against transformers in fp32."""

import functools
from typing import NamedTuple

import pytest
import torch
import transformers

from tests.support import models, vision
from tests.support.engine import generate, generate_batch, run_engine
from tests.support.models import assert_matches_transformers, random_prompts, save_tiny_model

pytestmark = pytest.mark.slow

MLA_FAMILIES = ["glm4_moe_lite", "deepseek_v2", "deepseek_v3"]
RECURRENT_FAMILIES = ["qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"]
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
(PREFIX,) = random_prompts(50, seed=2)
PROMPTS = [*random_prompts(1, 2, 17, 64), *(PREFIX + suffix for suffix in random_prompts(1, 9, 30))]
# Prompts exceed a step, and the batch outgrows the cache.
CONSTRAINED_ENGINE = {
    "max_model_len": 128,
    "max_num_batched_tokens": 40,
    "block_size": 16,
    "num_gpu_blocks_override": 22,
    "enable_prefix_caching": True,
    "disable_log_stats": False,
}
DEFAULT_SIZES = dict.fromkeys(
    ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes", "enable_prefix_caching")
)


class WorkloadResult(NamedTuple):
    completions: list[models.Completion]
    counters: dict[str, int]
    num_replays: int


def run_workload(llm):
    completions = [completion for _ in range(2) for completion in generate_batch(llm, PROMPTS, 36)]
    counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    (num_replays,) = llm.collective_rpc(lambda worker: worker.model_graphs.num_replays)
    return WorkloadResult(completions, counters, num_replays)


def mark_matrix(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    ("family", "enforce_eager"),
    [
        ("glm4_moe_lite", True),
        ("qwen3_5_moe_text", True),
        *(mark_matrix(f, False) for f in (*MLA_FAMILIES, *RECURRENT_FAMILIES, "gemma4_text")),
    ],
)
def test_chunked_prefill_preemption_and_prefix_caching(tmp_path, family, enforce_eager):
    model = save_tiny_model(family, tmp_path)
    run = run_engine(
        model, run_workload, env=IN_PROCESS, enforce_eager=enforce_eager, **CONSTRAINED_ENGINE
    )

    assert_matches_transformers(model, PROMPTS * 2, run.result.completions)
    assert run.result.counters["vllm:num_preemptions"] > 0
    assert run.result.counters["vllm:prefix_cache_hits"] > 0
    if not enforce_eager:
        reason = run.report.get_record("cpu_graph", 1)["skipped"]
        if family in MLA_FAMILIES:
            assert reason is None and run.result.num_replays > 0
        else:
            assert ("routing" if family == "gemma4_text" else "recurrent state") in reason
            assert run.result.num_replays == 0


@pytest.mark.matrix
def test_prefix_caching_needs_a_recurrent_layer_on_each_pipeline_stage(tmp_path):
    model = save_tiny_model("qwen3_5_text", tmp_path)
    with pytest.raises(Exception, match="pipeline stage that has no recurrent layer"):
        run_engine(model, id, enforce_eager=True, pipeline_parallel_size=2, **DEFAULT_SIZES)


@pytest.mark.matrix
def test_qwen3_5_with_an_image(tmp_path):
    model, prompt = vision.save_tiny_qwen3_5(tmp_path), vision.create_image_prompt(64, 96)
    job = functools.partial(generate, prompts=[prompt], new_tokens=8)
    run = run_engine(model, job, env=IN_PROCESS, skip_tokenizer_init=False, **DEFAULT_SIZES)

    expected = vision.generate_with_transformers(model, prompt, 8)
    models.assert_completions_match(run.result[0], expected)


@pytest.mark.matrix
def test_gemma4_with_a_vision_tower_needs_language_model_only(tmp_path):
    text_config = models.get_config("gemma4_text") | {"use_bidirectional_attention": "vision"}
    config = transformers.Gemma4Config(
        text_config=text_config, vision_config={"num_hidden_layers": 1, "intermediate_size": 96}
    )
    transformers.Gemma4ForConditionalGeneration(config).save_pretrained(tmp_path)
    job = functools.partial(generate_batch, prompts=PROMPTS, new_tokens=4)
    start = functools.partial(run_engine, tmp_path, job, env=IN_PROCESS, enforce_eager=True)

    assert_matches_transformers(tmp_path, PROMPTS, start(language_model_only=True).result)
    with pytest.raises(Exception, match="Pass --language-model-only"):
        start()


def get_max_concurrency(worker):
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    config = worker.model_runner.kv_cache_config
    return get_max_concurrency_for_kv_cache_config(worker.vllm_config, config)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "num_stages"), [("deepseek_v3", 1), ("qwen3_next", 1), ("qwen3_5_text", 2)]
)
def test_default_kv_cache_holds_max_num_seqs_requests(tmp_path, family, num_stages):
    """With two stages, the first has only recurrent layers."""
    layer_types = [*["linear_attention"] * 3, "full_attention"]
    overrides = {"num_hidden_layers": 4, "layer_types": layer_types} if num_stages == 2 else {}
    model = save_tiny_model(family, tmp_path, **overrides)

    def job(llm):
        return generate_batch(llm, PROMPTS, 4), llm.collective_rpc(get_max_concurrency)

    env = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    run = run_engine(
        model, job, env=env, enforce_eager=True, pipeline_parallel_size=num_stages, **DEFAULT_SIZES
    )

    completions, max_concurrencies = run.result
    assert_matches_transformers(model, PROMPTS, completions)
    assert max_concurrencies == [8 + 1] * num_stages


@pytest.mark.matrix
@pytest.mark.parametrize(
    "family", ["glm4_moe_lite", "qwen3_5_moe_text", "qwen3_next", "gemma4_text", "deepseek_v3"]
)
def test_sequence_parallelism(tmp_path, family):
    model, prompts = save_tiny_model(family, tmp_path), random_prompts(1, 3, 16, 41)
    job, env = functools.partial(generate, prompts=prompts), {"VLLM_WEFT_SP_MIN_TOKENS": "1"}
    run = run_engine(model, job, env=env, tensor_parallel_size=2)

    assert_matches_transformers(model, prompts, run.result)
    for rank in (0, 1):
        record = run.report.get_record("sequence_parallel", 41, rank)
        assert record["rewrites"] >= 1 + 2 * 3  # The embedding, and two blocks in each layer.


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_error_does_not_grow_over_2000_decode_steps(tmp_path, dtype):
    model = save_tiny_model("qwen3_5_text", tmp_path, max_position_embeddings=2304)
    job = functools.partial(generate, prompts=[PREFIX], new_tokens=2200)
    run = run_engine(
        model, job, env=IN_PROCESS, enforce_eager=True, dtype=dtype, max_model_len=2304
    )

    (completion,) = run.result
    logprobs = models.compute_logprobs(model, PREFIX, completion.tokens)
    expected = logprobs[range(2200), completion.tokens]
    errors = (torch.tensor(completion.logprobs) - expected).abs()
    early_error, late_error = errors[:200].mean(), errors[2000:].mean()
    print(f"mean logprob error: {early_error:.1e} at first, {late_error:.1e} after 2,000 steps")
    assert late_error < 2 * early_error
    assert errors.max() < 2e-4 or dtype == "bfloat16"
