"""Real vLLM on a GPU, with CUDA graphs: the plugin beside stock and an fp32 reference."""

import functools
from types import SimpleNamespace

import pytest
import torch

from tests.gpu import support
from tests.support import models
from tests.support.engine import run_engine
from tests.support.simulator import IS_SIMULATED

pytestmark = pytest.mark.gpu

NUM_LAYERS = 2
SHAPE = {
    "num_hidden_layers": NUM_LAYERS,
    "hidden_size": 256,
    # Eight tokens of this MLP take the tensor-core kernel.
    "intermediate_size": 1152,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "initializer_range": 0.04,
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED_EXPERT = {"shared_expert_intermediate_size": 128}
GROUPED = EXPERTS | {
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 0,
}
# Above the grouped kernels' threshold for these experts.
LONG = 270
# Batches that decode on each path, and prefills below and above that threshold.
BATCHES = [[7], [1, 30], [3, 17, 2], [1, 2, 3, 4, 5, 6, 7], [2] * 12, [LONG]]
# Rounding sends a few tokens to other experts on either side, so a median needs many steps.
NUM_REPEATS, NUM_OUTPUT_TOKENS = (1, 12) if IS_SIMULATED else (12, 16)
PROLOGUE, FEW_TOKEN_LINEAR, ATTENTION = (
    ("attention_prologue", 1),
    ("few_token_linear", 1),
    ("decode_attention", 1),
)
MOE = ("moe_decode", 1), ("moe_prefill", LONG)
ALL_MOE_PASSES = [PROLOGUE, FEW_TOKEN_LINEAR, ATTENTION, *MOE, ("expert_sum_norm", LONG)]
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
SHARED_PREFIX_LENGTH = 16
CASES = {
    "qwen3_moe": ("qwen3_moe", EXPERTS, {}, ALL_MOE_PASSES),
    "Triton experts": ("qwen3_moe", EXPERTS, {"moe_backend": "triton"}, ALL_MOE_PASSES),
    # A step verifies four tokens of each request, which FlashAttention serves.
    "n-gram speculation": (
        "qwen3_moe",
        EXPERTS,
        {"speculative_config": NGRAM, "disable_log_stats": False},
        [PROLOGUE, FEW_TOKEN_LINEAR, *MOE],
    ),
    "prefix caching": (
        "qwen3",
        {},
        {"enable_prefix_caching": True, "block_size": 16},
        [PROLOGUE, FEW_TOKEN_LINEAR, ATTENTION],
    ),
    "weight reload": ("qwen3_moe", EXPERTS, {"reload": True}, ALL_MOE_PASSES),
    "prologue in piecewise graphs": (
        "qwen3",
        {},
        {"splitting_ops": ["vllm::unified_attention_with_output"]},
        [PROLOGUE, FEW_TOKEN_LINEAR, ATTENTION],
    ),
    "llama, fp16": ("llama", {}, {"dtype": "float16"}, [PROLOGUE, FEW_TOKEN_LINEAR, ATTENTION]),
    "gemma3": (
        "gemma3_text",
        {"query_pre_attn_scalar": 128},
        {},
        [PROLOGUE, FEW_TOKEN_LINEAR, ATTENTION],
    ),
    "FP8 cache": (
        "qwen3",
        {},
        {"kv_cache_dtype": "fp8", "attention_config": {"flash_attn_version": 3}},
        [PROLOGUE, FEW_TOKEN_LINEAR],
    ),
    "Triton attention": (
        "qwen3",
        {},
        {"attention_backend": "TRITON_ATTN"},
        [PROLOGUE, FEW_TOKEN_LINEAR],
    ),
    "grouped top-k, shared experts, uncompiled": (
        "exaone_moe",
        GROUPED,
        {"mode": "NONE"},
        [ATTENTION, *MOE],
    ),
    "shared experts, compiled": (
        "qwen2_moe",
        EXPERTS | SHARED_EXPERT,
        {},
        [PROLOGUE, FEW_TOKEN_LINEAR, ATTENTION, *MOE],
    ),
    "Transformers backend": (
        "llama",
        {},
        {"model_impl": "transformers"},
        [PROLOGUE, FEW_TOKEN_LINEAR, ATTENTION],
    ),
    "FP8 weights": ("qwen3", {}, {"quantization": "fp8"}, [PROLOGUE, ("norm_fp8", 1)]),
    "FP8 weights, vLLM's quantizing kernel": (
        "qwen3",
        {},
        {"quantization": "fp8", "custom_ops": ["+quant_fp8"]},
        [PROLOGUE, ("norm_fp8", 1)],
    ),
    "block-FP8 weights": ("qwen3", {}, {"quantization": "fp8_per_block"}, [PROLOGUE, ATTENTION]),
}
MARKS = {
    "qwen3_moe": pytest.mark.gpu_ci,
    # The simulator has no FlashInfer, so this is its default.
    "Triton experts": pytest.mark.real_gpu,
}


def job(llm, weights_path=None):
    """With `weights_path`, the engine has started on other weights and reloads these first."""
    from vllm import SamplingParams

    config = llm.llm_engine.vllm_config

    def generate(prompts, new_tokens):
        params = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=support.NUM_LOGPROBS
        )
        return llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)

    def trace_kernels(prompt_length, new_tokens):
        llm.collective_rpc("start_trace")
        generate(models.random_prompts(prompt_length, seed=1000 + prompt_length), new_tokens)
        return llm.collective_rpc("stop_trace")[0]

    if weights_path:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(weights_path)})
    llm.collective_rpc("mark_start_of_serving")
    (before,) = llm.collective_rpc("read_first_kv_cache")
    generate(models.random_prompts(40), 1)
    (after,) = llm.collective_rpc("read_first_kv_cache")
    result = SimpleNamespace(
        cache=after[(after != before).flatten(1).any(1)], sequences=[], num_cached_tokens=0
    )
    (prefix,) = models.random_prompts(
        SHARED_PREFIX_LENGTH * config.cache_config.enable_prefix_caching
    )
    for seed, lengths in enumerate(BATCHES * NUM_REPEATS):
        prompts = [prefix + prompt for prompt in models.random_prompts(*lengths, seed=seed)]
        for prompt, request in zip(prompts, generate(prompts, NUM_OUTPUT_TOKENS), strict=True):
            (output,) = request.outputs
            tops = [
                {token: entry.logprob for token, entry in top.items()} for top in output.logprobs
            ]
            result.sequences.append((prompt, list(output.token_ids), tops))
            result.num_cached_tokens += request.num_cached_tokens
    (result.launches,) = llm.collective_rpc("get_launch_record")
    if config.speculative_config:
        counters = {metric.name: metric for metric in llm.get_metrics()}
        result.num_accepted_tokens = counters["vllm:spec_decode_num_accepted_tokens"].value
    # By the token count of a step. A 20-token prompt is past every small-batch kernel's range.
    result.traces = {1: trace_kernels(20, 4), LONG: trace_kernels(LONG, 1)}
    return result


def compute_sequence_errors(model, run):
    return [
        support.compute_errors(models.compute_logprobs(model, prompt, tokens), top_logprobs)
        for prompt, tokens, top_logprobs in run.result.sequences
    ]


@pytest.mark.parametrize("case", [pytest.param(name, marks=MARKS.get(name, ())) for name in CASES])
def test_plugin_is_as_accurate_as_stock(tmp_path, case, monkeypatch):
    family, overrides, options, expected_passes = CASES[case]
    if "kv_cache_dtype" in options and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("FlashAttention reads an FP8 cache only on Hopper")
    monkeypatch.setitem(models.FAMILIES, "exaone_moe", {})
    model = checkpoint = models.save_tiny_model(family, tmp_path / "model", **(SHAPE | overrides))
    options = support.GPU_ENGINE | options
    compilation = {
        key: options.pop(key) for key in ("mode", "custom_ops", "splitting_ops") if key in options
    }
    options |= {
        "compilation_config": support.create_compilation_config(1, 2, 4, 8, 16, **compilation),
        "max_model_len": 320,
        "max_num_batched_tokens": 320,
        "max_num_seqs": 12,
    }
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    run_job = job
    if options.pop("reload", False):
        run_job = functools.partial(job, weights_path=model)
        other_weights = SHAPE | overrides | {"initializer_range": 0.01}
        checkpoint = models.save_tiny_model(family, tmp_path / "initial", **other_weights)

    runs = actual, stock = support.run_with_and_without_plugin(
        lambda variant: run_engine(checkpoint, run_job, env=env | variant, **options)
    )

    errors = [compute_sequence_errors(model, run) for run in runs]
    medians = [torch.cat(sequence_errors).median().item() for sequence_errors in errors]
    worst = [
        max(sequence.median().item() for sequence in sequence_errors) for sequence_errors in errors
    ]
    print(f"{case}: median error {medians}; in the worst sequence {worst}")
    assert medians[0] <= 1.15 * medians[1]
    assert worst[0] <= 2 * worst[1]

    cache, stock_cache = actual.result.cache, stock.result.cache
    assert cache.numel() >= 40 * 2 * 128
    coarse = "kv_cache_dtype" in options or "quantization" in options
    assert (cache - stock_cache).norm() <= (2**-4 if coarse else 2**-8) * stock_cache.norm()

    assert not stock.report
    for name, num_tokens in expected_passes:
        record = actual.report.get_record(name, num_tokens)
        assert record["rewrites"] >= NUM_LAYERS - 1, record
        traces = (run.result.traces[num_tokens] for run in runs)
        support.assert_launched(name, *traces, NUM_LAYERS - 1)
    assert not actual.result.launches["compiled_while_serving"]
    assert bool(actual.result.num_cached_tokens) == ("enable_prefix_caching" in options)
    if "speculative_config" in options:
        assert actual.result.num_accepted_tokens > 0
    if run_job is not job:  # Had neither engine reloaded, the two would be equally wrong.
        assert medians[0] < 0.05
