"""Models through real engines against transformers, and what the platform rejects."""

import sys

import pytest
import torch
from transformers import AutoModel, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from tests.plugin.cpu.support import GRANITE, SMOL
from tests.support.engine import generate, run_engine, start_engine_process
from tests.support.models import (
    Completion,
    assert_matches_transformers,
    compute_logprobs,
    random_prompts,
    save_tiny_model,
)

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(1, 7, 150)
SCORED_PROMPTS = random_prompts(150, 5, 12)
BATCH = random_prompts(1, 2, 3, 7, 15, 16, 17, 30, 40)


def check_model(model, prompts=PROMPTS, new_tokens=4, **arguments):
    run = run_engine(model, lambda llm: generate(llm, prompts, new_tokens), **arguments)
    assert_matches_transformers(model, prompts, run.result)
    return run


def test_sliding_window_in_chunks_with_default_sizes(tmp_path):
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    model = save_tiny_model("gemma3_text", tmp_path, layer_types=layers)
    sizes = {"kv_cache_memory_bytes": None, "max_num_batched_tokens": 48, "block_size": 16}
    check_model(model, enforce_eager=True, **sizes)


def test_experts_on_two_pipeline_stages_without_the_kernels(tmp_path):
    model = save_tiny_model("qwen2_moe", tmp_path)
    # An empty list of GPUs makes vLLM expect one, unless the platform steps in.
    env = {"VLLM_WEFT_BACKEND": "reference", "CUDA_VISIBLE_DEVICES": ""}
    check_model(model, env=env, pipeline_parallel_size=2, enforce_eager=True)


def generate_batches_and_count_replays(llm):
    from vllm import SamplingParams

    # The batch shrinks from nine requests to one, across block boundaries. Then it does so again.
    prompts = [{"prompt_token_ids": prompt} for prompt in BATCH]
    params = [
        SamplingParams(temperature=0, max_tokens=5 * n, ignore_eos=True, logprobs=0)
        for n in range(1, len(BATCH) + 1)
    ]
    outputs = [r.outputs[0] for _ in range(2) for r in llm.generate(prompts, params)]
    completions = [
        Completion(
            list(o.token_ids), [p[t].logprob for t, p in zip(o.token_ids, o.logprobs, strict=True)]
        )
        for o in outputs
    ]
    return completions, llm.collective_rpc(lambda worker: worker.model_graphs.num_replays)[0]


@pytest.mark.parametrize(
    "family",
    [
        "qwen2_moe",
        *(
            pytest.param(f, marks=pytest.mark.matrix)
            for f in ("granitemoe", "gemma3_text", "qwen3")
        ),
    ],
)
def test_decode_steps_replay_cpu_graphs_and_match_transformers(tmp_path, family):
    model = save_tiny_model(family, tmp_path)
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    run = run_engine(
        model, generate_batches_and_count_replays, env=env, max_num_seqs=9, block_size=16
    )

    completions, num_replays = run.result
    assert_matches_transformers(model, BATCH * 2, completions)
    # Each of eight batch sizes has ten steps. Three warm up, record and verify its graph.
    assert num_replays == 8 * (10 - 3)
    assert run.report.get_record("cpu_graph", 1)["range"] == [1, 8]


@pytest.mark.matrix
@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_real_models_compiled(model):
    prompts = [AutoTokenizer.from_pretrained(model).encode("The capital of France is"), PROMPTS[2]]
    check_model(model, prompts, 16, kv_cache_memory_bytes=256 << 20)


@pytest.mark.matrix
def test_an_encoder_model():
    model, prompts = "sentence-transformers/all-MiniLM-L6-v2", random_prompts(5, 90)

    def embed(llm):
        outputs = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts])
        return [output.outputs.embedding for output in outputs]

    run = run_engine(model, embed, enforce_eager=True, skip_tokenizer_init=False)
    for prompt, embedding in zip(prompts, run.result, strict=True):
        mean = AutoModel.from_pretrained(model)(torch.tensor([prompt]))[0][0].mean(0)
        torch.testing.assert_close(torch.tensor(embedding), mean / mean.norm(), atol=1e-4, rtol=0)


_CONFIGURE = """
import sys
from vllm import EngineArgs
for arguments in eval(sys.argv[2]):
    try:
        engine = EngineArgs(sys.argv[1], skip_tokenizer_init=True, **arguments)
        config = engine.create_engine_config()
        compilation, worker = config.compilation_config, config.parallel_config.worker_cls
        print("OUTCOME", compilation.mode.name, compilation.ir_enable_torch_wrap, worker)
    except ValueError as error:
        print("OUTCOME", repr(str(error)))
"""


def configure(directory, cases, prelude="", **env):
    """What becomes of each set of engine arguments."""
    model = save_tiny_model("qwen3", directory / "model")
    command = [sys.executable, "-c", prelude + _CONFIGURE, str(model), repr(cases)]
    with start_engine_process(command, directory, env, None) as process:
        process.wait(600)
    log = (directory / "log").read_text()
    outcomes = [line for line in log.splitlines() if line.startswith("OUTCOME")]
    assert len(outcomes) == len(cases), log
    return outcomes


def test_unsupported_features_are_rejected_and_missing_compiler_runs_eager(tmp_path):
    unsupported = {
        "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8"},
        "quantized weights": {"quantization": "fp8"},
        "speculative decoding. Remove": {
            "speculative_config": {"method": "ngram", "num_speculative_tokens": 2}
        },
        "prompt embeddings": {"enable_prompt_embeds": True},
    }
    supported = {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16"}
    *errors, plain = configure(
        tmp_path, [*unsupported.values(), supported], CXX=str(tmp_path / "absent")
    )
    for feature, error in zip(unsupported, errors, strict=True):
        assert feature in error
    assert plain == "OUTCOME NONE False vllm_weft.plugin.cpu.worker.WeftCpuWorker"


def test_a_vllm_built_for_cpu_keeps_its_worker_and_gets_the_compiler(tmp_path):
    prelude = (
        "from vllm_weft.plugin.detection import PLATFORMS\n"
        "PLATFORMS['cpu'] = PLATFORMS['cpu'].replace('WeftCpuPlatform', 'WeftCpuBuildPlatform')\n"
        "import vllm.config, vllm.plugins, vllm.triton_utils\n"
        "vllm.plugins.load_general_plugins()\n"
        "vllm.triton_utils.HAS_TRITON = True\n"
    )
    (outcome,) = configure(tmp_path, [{}], prelude)
    assert outcome == "OUTCOME VLLM_COMPILE True vllm.v1.worker.cpu_worker.CPUWorker"


def score_beside_a_longer_prompt(llm):
    from vllm import SamplingParams

    def count_logits_rows(model):
        compute_logits, model.num_rows = model.compute_logits, 0

        def count_and_compute(hidden_states):
            model.num_rows += len(hidden_states)
            return compute_logits(hidden_states)

        model.compute_logits = count_and_compute

    llm.apply_model(count_logits_rows)
    prompts = [{"prompt_token_ids": prompt} for prompt in SCORED_PROMPTS]
    params = [SamplingParams(max_tokens=1, prompt_logprobs=n) for n in (None, 0, 2)]
    logprobs = [
        [
            step[t].logprob
            for t, step in zip(r.prompt_token_ids[1:], r.prompt_logprobs[1:], strict=True)
        ]
        for r in llm.generate(prompts, params)[1:]
    ]
    return logprobs, llm.apply_model(lambda model: model.num_rows)[0]


def test_gpt2_scores_only_the_prompts_that_ask(tmp_path):
    config = GPT2Config(vocab_size=384, n_embd=64, n_layer=2, n_head=2, initializer_range=0.1)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    # The last prompt spans two steps.
    run = run_engine(
        tmp_path,
        score_beside_a_longer_prompt,
        env=env,
        enforce_eager=True,
        max_num_batched_tokens=160,
    )

    logprobs, num_rows = run.result
    for prompt, actual in zip(SCORED_PROMPTS[1:], logprobs, strict=True):
        expected = compute_logprobs(tmp_path, prompt[:1], prompt[1:])[
            range(len(actual)), prompt[1:]
        ]
        torch.testing.assert_close(actual, expected.tolist(), atol=2e-4, rtol=0)
    # Each of the steps' four requests also has a row for sampling.
    assert num_rows == 5 + 12 + 4
    assert "Kernels: gumbel_argmax, linear, paged_attention in" in run.log
