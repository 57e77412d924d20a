"""The fusion passes inside real engines: they apply, and the outputs match transformers'."""

import pytest

from tests.conftest import HAS_GPU
from tests.support import models
from tests.support.engine import generate, run_engine

PROMPTS = models.random_prompts(1, 5, 12, 40)
NUM_LAYERS = 3
PASSES = "attention_prologue", "few_token_linear", "moe_decode", "moe_prefill", "expert_sum_norm"
matrix = pytest.mark.matrix
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(HAS_GPU, reason="FlashAttention has no fp32; see tests/gpu"),
]


def generate_and_record(llm):
    llm.collective_rpc("pop_expert_calls")
    return generate(llm, PROMPTS), llm.collective_rpc("pop_expert_calls")[0]


@pytest.mark.parametrize(
    ("family", "num_projections", "launches_saved"),
    [
        # Each layer has four projections. Two take a norm, and one of them an activation.
        pytest.param("llama", 4, 3, id="llama"),
        pytest.param("qwen3", 4, 3, id="qwen3", marks=matrix),
        # Its norm weights are computed in the graph, so Inductor keeps the norms.
        pytest.param("gemma3_text", 4, 1, id="gemma3", marks=matrix),
        pytest.param("mixtral", 3, 2, id="mixtral", marks=matrix),
        pytest.param("qwen3_moe", 3, 2, id="qwen3_moe"),
    ],
)
def test_fusions_apply_and_match_transformers(tmp_path, family, num_projections, launches_saved):
    model = models.save_tiny_model(family, tmp_path, num_key_value_heads=4)
    run = run_engine(
        model,
        generate_and_record,
        env={"VLLM_WEFT_PASSES": ",".join(f"+{name}" for name in PASSES)},
        worker_extension_cls="tests.support.as_on_gpu.AsOnGpu",
        compilation_config={
            "splitting_ops": [
                "vllm::unified_attention_with_output",
                "vllm::unified_kv_cache_update",
            ]
        },
    )
    completions, expert_calls = run.result
    models.assert_matches_transformers(model, PROMPTS, completions)
    assert run.report.get_record("attention_prologue", 40)["rewrites"] == NUM_LAYERS
    record = run.report.get_record("few_token_linear", 1)
    assert (record["rewrites"], record["launches_saved"]) == (
        NUM_LAYERS * num_projections,
        NUM_LAYERS * launches_saved,
    )
    assert "1 to 8 tokens" in run.report.get_record("few_token_linear", 40)["skipped"]
    if family in ("mixtral", "qwen3_moe"):
        # 5 and 12 tokens lie between the two ranges, and fall back to vLLM's experts.
        assert list(map(tuple, expert_calls)) == [(1, False), (40, False), (40, True)]
        assert run.report.get_record("moe_decode", 1)["rewrites"] == NUM_LAYERS
        assert run.report.get_record("moe_prefill", 40)["rewrites"] == NUM_LAYERS
        # The last layer's sum is not needed, so writing it would raise that subgraph's peak memory.
        assert run.report.get_record("expert_sum_norm", 40)["rewrites"] == NUM_LAYERS - 1
