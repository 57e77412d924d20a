"""The pipelined MoE layer over NCCL, against stock vLLM, on 2 and 4 GPUs."""

import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from tests.gpu.support import compute_errors, create_compilation_config
from tests.gpu.test_several_gpus import (
    ENGINE,
    MODEL_CONFIG,
    NO_FUSED_ALL_REDUCE,
    assert_launches_are_safe,
)
from tests.support import models
from tests.support.engine import NUM_OUTPUT_TOKENS, SMALL_ENGINE, serve

pytestmark = pytest.mark.gpu

# Below the threshold, in CUDA graphs, and above their sizes.
PROMPTS = models.random_prompts(1, 3, 7, 8, 23, 41)
FROM_3_TOKENS = {"VLLM_WEFT_OVERLAP_MIN_TOKENS": "3"}
MAX_ERROR_RATIO = 1.15


def measure_errors(server, model, prompt, dp_rank):
    body = {"prompt": prompt, "max_tokens": NUM_OUTPUT_TOKENS, "temperature": 0, "logprobs": 20}
    body |= dict.fromkeys(("ignore_eos", "return_token_ids", "return_tokens_as_token_ids"), True)
    headers = {"X-data-parallel-rank": str(dp_rank)}
    (choice,) = server.post("/v1/completions", body, headers)["choices"]
    top_logprobs = [
        {int(token.rpartition(":")[2]): logprob for token, logprob in step.items()}
        for step in choice["logprobs"]["top_logprobs"]
    ]
    return compute_errors(models.compute_logprobs(model, prompt, choice["token_ids"]), top_logprobs)


def run_server(model, env, tp_size, mode, **arguments):
    compilation = create_compilation_config(1, 4, 8, mode=mode, **NO_FUSED_ALL_REDUCE)
    arguments |= {"data_parallel_size": 2, "tensor_parallel_size": tp_size, "api_server_count": 1}
    arguments = SMALL_ENGINE | ENGINE | arguments | {"compilation_config": compilation}
    with serve(model, env=env | {"VLLM_SERVER_DEV_MODE": "1"}, engine_args=arguments) as server:
        server.call_workers("mark_start_of_serving")
        measure = functools.partial(measure_errors, server, model)
        # One data-parallel rank is idle; then both work, on uneven batches.
        errors = [measure(prompt, 0) for prompt in PROMPTS]
        with ThreadPoolExecutor() as pool:
            errors += pool.map(measure, PROMPTS, [0, 1, 1, 1, 0, 1])
        return SimpleNamespace(
            errors=torch.cat(errors),
            report=server.report,
            exchanges=server.call_workers("pop_exchanges")[0],
            launches=server.call_workers("get_launch_record"),
            peak_bytes=server.call_workers("get_profiled_peak_bytes")[0],
        )


@pytest.mark.parametrize("mode", ["VLLM_COMPILE", "NONE"])
@pytest.mark.parametrize(
    "tp_size", [pytest.param(size, marks=pytest.mark.num_gpus(2 * size)) for size in (1, 2)]
)
def test_error_and_memory_are_no_greater_than_stock(tmp_path, tp_size, mode):
    # Some tokens have no expert on some rank.
    config = MODEL_CONFIG | {"num_experts": 8, "num_experts_per_tok": 3}
    model = models.save_tiny_model("qwen2_moe", tmp_path, **config)

    actual = run_server(model, FROM_3_TOKENS, tp_size, mode)
    stock = run_server(model, {"VLLM_WEFT_DISABLE": "1"}, tp_size, mode)

    assert actual.report.get_record("expert_overlap", 41)["rewrites"] == 2
    assert all(exchange["is_on_side_stream"] for exchange in actual.exchanges)
    assert any(exchange["num_in_flight"] for exchange in actual.exchanges)
    # Row counts, for a dispatch by owner, are never captured.
    assert {(exchange["dtype"], exchange["is_captured"]) for exchange in actual.exchanges} == {
        ("torch.float16", True),
        ("torch.float16", False),
        ("torch.int64", False),
    }
    assert_launches_are_safe(actual.launches)
    assert not stock.exchanges
    assert actual.errors.isfinite().all()
    # Rounding changes a few tokens' experts in either engine.
    assert actual.errors.median() <= MAX_ERROR_RATIO * stock.errors.median()
    assert actual.peak_bytes <= stock.peak_bytes


@pytest.mark.num_gpus(2)
def test_fp8_experts_with_int8_messages(tmp_path):
    model = models.save_tiny_model("qwen3_moe", tmp_path, hidden_size=256, **MODEL_CONFIG)
    options = {"quantization": "fp8_per_block", "dtype": "bfloat16"}
    env = FROM_3_TOKENS | {"VLLM_WEFT_INT8_MIN_TOKENS": "1"}

    actual = run_server(model, env, 1, "NONE", **options)
    stock = run_server(model, {"VLLM_WEFT_DISABLE": "1"}, 1, "NONE", **options)

    assert {(exchange["dtype"], exchange["is_captured"]) for exchange in actual.exchanges} == {
        ("torch.int8", False),
        ("torch.int8", True),
    }
    assert_launches_are_safe(actual.launches)
    assert actual.errors.isfinite().all()
    assert actual.errors.median() <= MAX_ERROR_RATIO * stock.errors.median()
