"""`vllm serve` on trained weights and real text: the plugin beside stock and fp32 transformers."""

from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import torch

from tests.gpu import support
from tests.support import models
from tests.support.engine import serve
from tests.support.simulator import IS_SIMULATED

pytestmark = pytest.mark.gpu

DENSE, MOE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
# A simulated step of these models takes seconds for each token.
NUM_TEXTS, MAX_TEXT_TOKENS, NUM_DECODED_TOKENS = (4, 30, 8) if IS_SIMULATED else (50, 700, 48)
NUM_SIMULATED_MOE_LAYERS = 4
# These make the server decode given tokens. They change no kernel.
SCORING = {
    "enable_scale_out": True,
    "enable_trace_replay": True,
    "worker_extension_cls": support.GPU_ENGINE["worker_extension_cls"],
}
SHARED_GPU = support.GPU_ENGINE | {"kv_cache_memory_bytes": 1 << 30, "max_model_len": 1024}
SIMULATED_GPU = support.GPU_ENGINE | {
    "max_model_len": 32,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 2,
    "compilation_config": support.create_compilation_config(1, 2),
}
ENGINE = SIMULATED_GPU if IS_SIMULATED else SHARED_GPU
DENSE_PASSES = ["attention_prologue", "few_token_linear", "decode_attention"]


def load_texts(model):
    """Token ids of sections of the Python language reference, without their headings."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = (tokenizer.encode(topics[name].partition("\n\n")[2]) for name in sorted(topics))
    texts = [ids[:MAX_TEXT_TOKENS] for ids in texts if len(ids) > 2 * NUM_DECODED_TOKENS]
    assert len(texts) >= NUM_TEXTS
    return texts[:NUM_TEXTS]


def score_by_prefill(server, text):
    """For each token but the first, the logprobs of its likeliest alternatives by token id."""
    body = {"prompt": text, "max_tokens": 1, "prompt_logprobs": support.NUM_LOGPROBS}
    steps = server.post("/v1/completions", body)["choices"][0]["prompt_logprobs"][1:]
    return [{int(token): entry["logprob"] for token, entry in step.items()} for step in steps]


def score_by_decode(server, text, num_tokens=NUM_DECODED_TOKENS):
    """The same for the last `num_tokens` tokens."""
    prompt, continuation = text[:-num_tokens], text[-num_tokens:]
    params = {
        "trace_decode_token_ids": continuation,
        "max_tokens": num_tokens,
        "logprobs": support.NUM_LOGPROBS,
    }
    body = {"token_ids": prompt, "sampling_params": params}
    (choice,) = server.post("/inference/v1/generate", body)["choices"]
    assert choice["token_ids"] == continuation
    return [
        {top["token_id"]: top["logprob"] for top in step["top_logprobs"]}
        for step in choice["logprobs"]["content"]
    ]


def serve_and_score(model, texts, engine_args, cache, env):
    env = {"VLLM_SERVER_DEV_MODE": "1"} | env
    with serve(model, env=env, cache=cache, engine_args=SCORING | engine_args) as server:
        server.call_workers("mark_start_of_serving")
        # Decoding goes first, since its prompts would otherwise be in the prefix cache.
        with ThreadPoolExecutor(2) as pool:
            scores = {"decode": list(pool.map(lambda text: score_by_decode(server, text), texts))}
        scores["prefill"] = [score_by_prefill(server, text) for text in texts]
        server.call_workers("start_trace")
        body = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 2}
        answer = server.post("/v1/completions", body)["choices"][0]["text"]
        (trace,), (launches,) = map(server.call_workers, ("stop_trace", "get_launch_record"))
        assert not launches["compiled_while_serving"]
        return SimpleNamespace(scores=scores, answer=answer, trace=trace, report=server.report)


def compute_mean_error(model, texts, scores):
    errors = []
    for text, steps in zip(texts, scores, strict=True):
        expected = models.compute_logprobs(model, text[: -len(steps)], text[-len(steps) :])
        errors.append(support.compute_errors(expected, steps))
    return torch.cat(errors).mean().item()


def assert_as_accurate_as_stock(model, texts, run, stock, passes):
    for phase in run.scores:
        errors = [
            compute_mean_error(model, texts, engine_run.scores[phase])
            for engine_run in (run, stock)
        ]
        print(f"{model}, {phase}: error {errors[0]:.4f}, stock {errors[1]:.4f}")
        assert errors[0] <= 1.15 * errors[1]
    for name in passes:
        support.assert_launched(name, run.trace, stock.trace, min_launches=2)


def serve_with_and_without_plugin(model, texts, engine_args, passes, tmp_path):
    def run(env):
        cache = tmp_path / ("stock" if env else "plugin")
        return serve_and_score(model, texts, engine_args, cache, env)

    runs = support.run_with_and_without_plugin(run)
    assert_as_accurate_as_stock(model, texts, *runs, passes)
    return runs


def save_first_layers(model, num_layers, directory):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(model).save_pretrained(directory)
    truncated = AutoModelForCausalLM.from_pretrained(model, num_hidden_layers=num_layers)
    truncated.save_pretrained(directory)
    return directory


def test_moe_is_as_accurate_as_stock(tmp_path):
    model = MOE
    if IS_SIMULATED:
        model = save_first_layers(MOE, NUM_SIMULATED_MOE_LAYERS, tmp_path / "model")
    passes = [*DENSE_PASSES, "moe_decode"]
    serve_with_and_without_plugin(model, load_texts(MOE), ENGINE, passes, tmp_path)


def test_dense_is_as_accurate_as_stock(tmp_path):
    run, _ = serve_with_and_without_plugin(DENSE, load_texts(DENSE), ENGINE, DENSE_PASSES, tmp_path)
    assert "Paris" in run.answer


@pytest.mark.real_gpu
def test_dense_with_default_flags_cold_and_warm(tmp_path):
    """The warm server takes all of the GPU's memory, so run this test with no other beside it."""
    texts, env = load_texts(DENSE), {}
    # vLLM's compile cache key leaves out the size of the KV cache.
    small_cache = {
        name: SHARED_GPU[name] for name in ("kv_cache_memory_bytes", "gpu_memory_utilization")
    }

    cold, stock = serve_with_and_without_plugin(DENSE, texts, small_cache, DENSE_PASSES, tmp_path)
    warm = serve_and_score(DENSE, texts, {}, tmp_path / "plugin", env)

    assert_as_accurate_as_stock(DENSE, texts, warm, stock, DENSE_PASSES)
    records = [run.report.get_record("few_token_linear", 1) for run in (cold, warm)]
    assert [record["cached"] for record in records] == [False, True]
