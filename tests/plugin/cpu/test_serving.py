"""A real model behind `vllm serve`, through the OpenAI client, against transformers in fp32."""

import asyncio
import itertools
import json
import random
import re
import time

import openai
import psutil
import pytest
import requests
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.plugin.cpu import extreme_requests
from tests.plugin.cpu.support import SMOL, assert_drawn_from
from tests.support.engine import serve

PROMPT = "Once upon a time, there was a"
# 24 blocks, of which one request may need 16; and steps shorter than a long prompt.
FLAGS = (
    "--no-skip-tokenizer-init",
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
    "--block-size=16",
    "--num-gpu-blocks-override=24",
    "--max-num-batched-tokens=64",
    "--max-num-seqs=16",
    "--enforce-eager",
)


@pytest.fixture(scope="module")
def server():
    # None of these may stop the start: two Kubernetes service links, and a blank value.
    env = {
        "VLLM_WEFT_SERVICE_HOST": "127.0.0.1",
        "VLLM_WEFT_PORT_8000_TCP": "tcp://127.0.0.1:8000",
        "VLLM_CPU_KVCACHE_SPACE": "",
    }
    with serve(SMOL, *FLAGS, env=env) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


class Oracle:
    def __init__(self):
        self.model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(SMOL)
        self.prompt = self.tokenizer.encode(PROMPT)

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]

    def assert_greedy(self, prompt, tokens, adjust=lambda logits, before: logits):
        """Each token is the best, given those before it."""
        rows = self.logits(prompt + tokens)[len(prompt) - 1 : -1]
        assert tokens
        assert tokens == [int(adjust(row, tokens[:n]).argmax()) for n, row in enumerate(rows)]


@pytest.fixture(scope="module")
def oracle():
    return Oracle()


def request(prompt=PROMPT, **options):
    options = {"temperature": 0, "max_tokens": 12, "return_token_ids": True} | options
    return {
        "model": SMOL,
        "prompt": prompt,
        "stream": options.pop("stream", False),
        "extra_body": options,
    }


def complete(client, prompt=PROMPT, **options):
    return client.completions.create(**request(prompt, **options)).choices


def metric(server, name):
    text = requests.get(f"{server.url}/metrics", timeout=60).text
    return float(re.search(rf"^vllm:{name}{{.*}} (.*)$", text, re.MULTILINE)[1])


def random_tokens(count, seed):
    return random.Random(seed).choices(range(100, 40000), k=count)


def test_greedy_tokens_equal_transformers(client, oracle):
    oracle.assert_greedy(oracle.prompt, complete(client, max_tokens=32)[0].token_ids)


def test_streaming_and_stop_strings(client):
    text = complete(client)[0].text
    chunks = list(client.completions.create(**request(stream=True)))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    stop = text.split()[3]
    (stopped,) = complete(client, stop=[stop])
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"temperature": 1.5, "top_k": 6}, lambda p: torch.arange(len(p)) < 6),
        ({"temperature": 1.0, "top_p": 0.5}, lambda p: p.cumsum(0) - p < 0.5),
        ({"temperature": 1.2, "min_p": 0.1}, lambda p: p >= 0.1 * p[0]),
    ],
    ids=["top-k", "top-p", "min-p"],
)
def test_choices_follow_the_distribution(client, oracle, options, kept):
    prompt = oracle.tokenizer.encode("I like")
    ranked, order = (oracle.logits(prompt)[-1] / options["temperature"]).softmax(-1).sort(0, True)
    expected = torch.zeros_like(ranked).scatter(0, order, ranked * kept(ranked))
    choices = complete(client, prompt, max_tokens=1, n=400, seed=1, **options)
    assert_drawn_from([choice.token_ids[0] for choice in choices], expected / expected.sum())


def test_a_seed_gives_the_same_tokens_in_any_batch(client):
    alone = complete(client, temperature=1, seed=7)[0].token_ids
    assert complete(client, ["Hello", PROMPT], temperature=1, seed=7)[1].token_ids == alone
    assert complete(client, temperature=1, seed=8)[0].token_ids != alone


def test_penalties(client, oracle):
    prompt = oracle.tokenizer.encode("one two one two one two one two")

    def penalise(logits, before):
        counts = torch.bincount(torch.tensor(before, dtype=torch.int64), minlength=len(logits))
        seen = list({*prompt, *before})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.1, logits[seen] * 1.1)
        return logits - 0.9 * counts - 0.4 * (counts > 0)

    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.9, "presence_penalty": 0.4}
    tokens = complete(client, prompt, max_tokens=20, **penalties)[0].token_ids
    oracle.assert_greedy(prompt, tokens, penalise)
    assert tokens != complete(client, prompt, max_tokens=20)[0].token_ids


def test_logit_bias_allowed_token_ids_and_min_tokens(client, oracle):
    end = oracle.tokenizer.eos_token_id
    assert complete(client, logit_bias={500: 100}, max_tokens=3)[0].token_ids == [500] * 3
    assert set(complete(client, allowed_token_ids=[600, 700])[0].token_ids) <= {600, 700}
    assert complete(client, logit_bias={end: 100}, min_tokens=4)[0].token_ids.index(end) == 4


def test_logprobs_of_a_prompt_that_takes_several_steps(client, oracle):
    prompt = random_tokens(150, seed=1)
    (choice,) = complete(client, prompt, max_tokens=4, logprobs=3, prompt_logprobs=0)
    tokens = prompt + choice.token_ids
    expected = oracle.logits(tokens).log_softmax(-1)[:-1]
    of_prompt = zip(choice.prompt_logprobs[1:], prompt[1:], strict=True)
    actual = [
        row[str(token)]["logprob"] for row, token in of_prompt
    ] + choice.logprobs.token_logprobs
    chosen = expected.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    torch.testing.assert_close(torch.tensor(actual), chosen, atol=1e-3, rtol=0)
    best = sorted(choice.logprobs.top_logprobs[-1].values(), reverse=True)
    torch.testing.assert_close(torch.tensor(best), expected[-1].topk(3).values, atol=1e-3, rtol=0)


def test_structured_output(client):
    properties = {"animal": {"enum": ["cat", "dog"]}, "tame": {"type": "boolean"}}
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    reply = client.chat.completions.create(
        model=SMOL,
        messages=[{"role": "user", "content": "Describe a pet in JSON."}],
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "pet", "schema": schema | {"type": "object"}},
        },
        temperature=0,
        max_tokens=60,
    )
    pet = json.loads(reply.choices[0].message.content)
    assert pet["animal"] in ("cat", "dog") and isinstance(pet["tame"], bool)


def test_cached_prefix_gives_the_same_output(client, oracle):
    prefix = random_tokens(100, seed=2)
    complete(client, prefix)
    reply = client.completions.create(**request(prefix + oracle.prompt))
    assert reply.usage.prompt_tokens_details.cached_tokens == 96
    oracle.assert_greedy(prefix + oracle.prompt, reply.choices[0].token_ids)


def test_preempted_requests_resume(server, client, oracle):
    before, prompts = (
        metric(server, "num_preemptions_total"),
        [random_tokens(60, n) for n in range(5)],
    )
    choices = complete(client, prompts, max_tokens=30, ignore_eos=True)
    for prompt, choice in zip(prompts, choices, strict=True):
        oracle.assert_greedy(prompt, choice.token_ids)
    assert metric(server, "num_preemptions_total") > before


def test_a_cancelled_request_stops(server, client):
    before = metric(server, "generation_tokens_total")
    with client.completions.create(
        **request(stream=True, max_tokens=240, ignore_eos=True)
    ) as stream:
        next(stream)
    complete(client, max_tokens=1)
    while metric(server, "num_requests_running"):
        time.sleep(0.1)
    assert metric(server, "generation_tokens_total") - before < 240


MALFORMED = [
    ({"logit_bias": dict.fromkeys(range(2000), 1)}, "logit_bias"),
    ({"logit_bias": {10**6: 1}}, "logit_bias"),
    ({"allowed_token_ids": list(range(2000))}, "allowed_token_ids"),
    ({"stop_token_ids": list(range(200)), "min_tokens": 2}, "stop_token_ids"),
    ({"seed": 2**70}, "seed"),
    ({"repetition_detection": {"max_pattern_size": 1, "min_count": 2**64}}, "repetition_detection"),
    ({"top_p": 0, "temperature": 1}, "top_p"),
    ({"temperature": -1}, "temperature"),
    ({"prompt": [10**6]}, "vocabulary"),
    ({"prompt": [5] * 300}, "length"),
    ({"structured_outputs": {"regex": "(("}}, "(?i)regex|grammar"),
]


@pytest.mark.parametrize(("options", "named"), MALFORMED, ids=[name for _, name in MALFORMED])
def test_invalid_request_is_rejected_and_the_engine_survives(client, options, named):
    with pytest.raises(openai.BadRequestError, match=named):
        complete(client, **options)
    assert complete(client, max_tokens=1)[0].token_ids


def test_logprobs_of_every_shape_stay_below_the_recompile_limit(client):
    for length, count in itertools.product((2, 3, 50), (0, 1, 5)):
        prompt = random_tokens(length, seed=length)
        (choice,) = complete(client, prompt, max_tokens=1, logprobs=count, prompt_logprobs=count)
        assert len(choice.prompt_logprobs) == length
        assert len(choice.logprobs.top_logprobs[0]) == max(count, 1)


@pytest.mark.parametrize("penalty", [1e39, 1e-50])
def test_a_repetition_penalty_outside_fp32_gives_the_fp64_result(client, oracle, penalty):
    def penalize(logits, before):
        logits, seen = logits.double(), list({*oracle.prompt, *before})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        return logits

    tokens = complete(client, max_tokens=3, repetition_penalty=penalty)[0].token_ids
    oracle.assert_greedy(oracle.prompt, tokens, penalize)


def test_the_largest_seed_wraps_around_for_the_second_choice(client):
    options = {"temperature": 2, "max_tokens": 3}
    _, second = complete(client, seed=2**63 - 1, n=2, **options)
    assert second.token_ids == complete(client, seed=-(2**63), **options)[0].token_ids


def test_a_grammar_with_no_allowed_token_fails_only_its_own_request(client):
    with pytest.raises(openai.InternalServerError):
        complete(client, structured_outputs={"regex": "[0-9]+"}, allowed_token_ids=[600])
    assert complete(client, max_tokens=1)[0].token_ids


def test_extreme_parameters_get_200_or_400(server, oracle):
    statuses = extreme_requests.send_requests(server, range(32), oracle.model.config.vocab_size)
    assert statuses[200] > statuses[400] > 0


@pytest.mark.matrix
def test_a_thousand_mixed_requests_from_32_clients(server, client, oracle):
    prompts = [random_tokens(random.Random(n).randint(1, 90), n) for n in range(12)]
    answers = [complete(client, prompt, ignore_eos=True)[0].token_ids for prompt in prompts]
    for prompt, answer in zip(prompts, answers, strict=True):
        oracle.assert_greedy(prompt, answer)
    sampling = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 3, "max_tokens": 4}
    samples = [complete(client, prompt, **sampling)[0].token_ids for prompt in prompts]

    async def one(api, number):
        rng = random.Random(number)
        n, kind = rng.randrange(len(prompts)), rng.randrange(10)
        if kind == 0:
            options, named = rng.choice(MALFORMED)
            with pytest.raises(openai.BadRequestError, match=named):
                await api.create(**request(**options))
        elif kind == 1:
            async with await api.create(
                **request(prompts[n], stream=True, max_tokens=99)
            ) as stream:
                await anext(stream)
        elif kind == 2:
            assert (await api.create(**request(prompts[n], **sampling))).choices[
                0
            ].token_ids == samples[n]
        else:
            length, logprobs = rng.randint(1, 12), rng.choice([None, 2])
            body = request(
                prompts[n], max_tokens=length, logprobs=logprobs, ignore_eos=True, stream=True
            )
            tokens = [
                t async for chunk in await api.create(**body) for t in chunk.choices[0].token_ids
            ]
            assert tokens == answers[n][:length]

    async def clients(numbers):
        async with openai.AsyncOpenAI(
            base_url=client.base_url, api_key="unused", max_retries=0
        ) as api:

            async def keep_asking():
                for number in numbers:
                    await one(api.completions, number)

            await asyncio.gather(*(keep_asking() for _ in range(32)))

    resident = []
    for first in range(0, 1000, 250):
        asyncio.run(clients(iter(range(first, first + 250))))
        resident.append(
            sum(p.memory_info().rss for p in psutil.Process().children(recursive=True)) >> 20
        )
    print("resident MiB after each 250 requests:", resident)
    assert resident[-1] - resident[0] < 64
