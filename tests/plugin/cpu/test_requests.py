"""Request values that exceed the sampler's buffers or the vocabulary, on vLLM's own components."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.inputs import PlaceholderRange
from vllm.v1.worker.cpu import logprob
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.states import CPURequestState

from tests.plugin.cpu import extreme_requests
from tests.plugin.cpu.support import SMOL
from tests.support.engine import serve
from tests.support.models import save_tiny_model
from vllm_weft import plugin
from vllm_weft.plugin.cpu.request_checks import check_final_request, check_sampling_params
from vllm_weft.plugin.cpu.sampler_inputs import normalize_sampling_params

LOGITS = torch.tensor([[-3.0, 1.0, 5.0, 4.0, 2.0, -1.0]])
VOCAB_SIZE, MAX_MODEL_LEN, PROMPT = 6, 16, [0, 1, 4, 5]


@pytest.fixture(autouse=True)
def cpu_plugin():
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        pytest.skip("needs the CPU platform")
    plugin.register()
    with torch.compiler.set_stance("force_eager"):
        yield


def sample_token(params):
    """The greedy token after PROMPT, from vLLM's request state and sampler."""
    params = normalize_sampling_params(params, VOCAB_SIZE, MAX_MODEL_LEN)
    device = torch.device("cpu")
    state = CPURequestState(1, MAX_MODEL_LEN, MAX_MODEL_LEN, VOCAB_SIZE, device)
    state.add_request("request", len(PROMPT), PROMPT, 0, params.max_tokens)
    sampler = CPUSampler(SimpleNamespace(reasoning_config=None), 1, VOCAB_SIZE, device, state)
    sampler.add_request(0, params)
    index, position = torch.tensor([0]), torch.tensor([len(PROMPT) - 1])
    token_ids, logits = sampler.sample(
        LOGITS, index, index, index.numpy(), position, index, index, np.array([len(PROMPT)])
    )
    assert not logits.isnan().any()
    return int(token_ids)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"repetition_penalty": 1e39, "allowed_token_ids": [0, 5]}, 5),
        ({"repetition_penalty": 1e-50, "allowed_token_ids": [1, 2, 4]}, 4),
        ({"max_tokens": sys.maxsize, "min_tokens": sys.maxsize, "stop_token_ids": [2]}, 3),
        ({"logit_bias": {1: math.inf, 3: -math.inf}, "allowed_token_ids": [3, 4]}, 4),
        ({"logprobs": 2**40}, 2),
        ({"seed": 2**63}, 2),
    ],
    ids=str,
)
def test_values_that_overflow_a_buffer_sample_the_exact_token(options, expected):
    assert sample_token(SamplingParams(temperature=0, **options)) == expected


def test_out_of_vocabulary_eos_ids_and_bad_words_are_ignored_and_the_rest_apply():
    params = SamplingParams(temperature=0, min_tokens=1, bad_words=["known", "added"])
    params.update_from_generation_config({"eos_token_id": [2, -100, 2**40]}, VOCAB_SIZE)
    token_ids = {"known": [3], "added": [VOCAB_SIZE]}
    params.update_from_tokenizer(
        SimpleNamespace(encode=lambda text, **_: token_ids[text.strip()], max_token_id=VOCAB_SIZE)
    )

    assert sample_token(params) == 4
    assert VOCAB_SIZE in params.all_stop_token_ids


def test_prompt_scoring_accepts_placeholders_and_more_logprobs_than_tokens():
    params = normalize_sampling_params(SamplingParams(prompt_logprobs=20), VOCAB_SIZE, 16)

    _, scores, _ = logprob.compute_prompt_logprobs_with_chunking(
        torch.tensor([3, VOCAB_SIZE]), LOGITS.expand(2, -1), lambda x: x, params.prompt_logprobs
    )

    torch.testing.assert_close(scores[0], LOGITS[0].log_softmax(0)[[3, 2, 3, 4, 1, 5, 0]])


def check_request(prompt=PROMPT, placeholder=None, eos_token_ids=(2,), **options):
    params = SamplingParams(**options)
    check_sampling_params(params)
    params.update_from_generation_config({"eos_token_id": eos_token_ids})
    mm_features = [SimpleNamespace(mm_position=placeholder)] if placeholder else None
    request = SimpleNamespace(
        params=params, sampling_params=params, prompt_token_ids=prompt, mm_features=mm_features
    )
    check_final_request(request, VOCAB_SIZE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": {1: math.nan}}, "logit_bias"),
        ({"max_tokens": 2**64}, "max_tokens"),
        ({"max_tokens": 4.0}, "max_tokens"),
        ({"stop_token_ids": list(range(3, 131))}, "EOS tokens.*stop_token_ids: 129"),
        ({"min_tokens": 1, "ignore_eos": True, "eos_token_ids": range(129)}, "EOS tokens has 129"),
        ({"prompt": [1, 9]}, "Token id 9"),
        ({"prompt": [9, 9, 8], "placeholder": PlaceholderRange(0, 2)}, "Token id 8"),
        (
            {"prompt": [9, 9], "placeholder": PlaceholderRange(0, 2), "prompt_logprobs": 0},
            "prompt_logprobs",
        ),
    ],
)
def test_a_request_that_the_engine_cannot_run_is_rejected_by_name(options, message):
    with pytest.raises(VLLMValidationError, match=message):
        check_request(**options)


def test_placeholders_may_exceed_the_vocabulary():
    check_request([1, 9, 9, 1], PlaceholderRange(1, 2), stop_token_ids=list(range(128)))


@pytest.mark.matrix
@pytest.mark.parametrize("mode", ["--enforce-eager", "--no-enforce-eager"])
def test_2000_extreme_requests_leave_the_server_alive_with_flat_memory(tmp_path, mode):
    # The tokenizer has 49152 ids, so one bad word and one EOS id are out of vocabulary.
    vocab_size, tokenizer = 49100, AutoTokenizer.from_pretrained(SMOL)
    assert max(tokenizer.encode("ectable")) >= vocab_size
    model = save_tiny_model("qwen3", tmp_path, vocab_size=vocab_size, eos_token_id=[2, 3, 49120])
    tokenizer.save_pretrained(model)
    options = ("--no-skip-tokenizer-init", "--enable-prefix-caching", "--max-num-batched-tokens=64")
    # The KV cache is small so that the first requests touch all of its pages.
    options += ("--block-size=16", "--num-gpu-blocks-override=64", mode)

    rss_mib, num_accepted = [], 0
    with serve(model, *options) as server:
        for start in range(0, 2000, 250):
            seeds = range(start, start + 250)
            num_accepted += extreme_requests.send_requests(server, seeds, vocab_size)[200]
            processes = psutil.Process().children(recursive=True)
            rss_mib.append(sum(process.memory_info().rss for process in processes) >> 20)
        log = (server.directory / "log").read_text()

    print(f"{mode}: {num_accepted} of 2000 accepted; RSS in MiB after each 250: {rss_mib}")
    assert num_accepted > 1000
    assert "recompile_limit" not in log
    assert rss_mib[-1] - rss_mib[0] < 64
