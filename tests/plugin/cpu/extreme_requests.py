"""Seeded completion requests whose parameters are at the ends of their ranges."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import requests

INT64_MAX = 2**63 - 1


def build_request(seed, vocab_size):
    rng = random.Random(seed)
    last_id = vocab_size - 1

    def sample_ids(*counts):
        return [last_id, *rng.sample(range(last_id), rng.choice(counts) - 1)]

    choices = {
        "temperature": [0, 5e-324, 1e-5, 0.01, 2],
        "top_k": [-1, 1, last_id, vocab_size + 1, 2**31, INT64_MAX],
        "top_p": [5e-324, 1e-9, 1 - 1e-16],
        "min_p": [5e-324, 0.5, 1],
        "seed": [-INT64_MAX - 1, -1, 2**32, INT64_MAX],
        "repetition_penalty": [5e-324, 1e-45, 1e-38, 3.4e38, 1e39, 1.7e308],
        "frequency_penalty": [-2, 5e-324, 2],
        "presence_penalty": [-2, 2],
        "logit_bias": [{i: rng.choice([-1e308, 100, 1e308]) for i in sample_ids(1, 1024)}],
        "allowed_token_ids": [sample_ids(1, 2, 1024), [0] * 1024],
        "stop_token_ids": [sample_ids(1, 64, 65, 128)],
        "stop": [["e", "\0", "\U0001f600" * 300]],
        "bad_words": [["a", " the cat", "\U0001f600"], ["ectable", "<|im_end|>"]],
        "min_tokens": [1, 2],
        "ignore_eos": [True],
        "logprobs": [0, 1, 5, 20],
        "prompt_logprobs": [0, 1, 5, 20],
        "logprob_token_ids": [sample_ids(1, 128)],
        "echo": [True],
        "n": [2],
        "stream": [True],
        "stream_interval": [1, INT64_MAX],
        "truncate_prompt_tokens": [-1, 1],
        "repetition_detection": [
            {"max_pattern_size": rng.choice([1, INT64_MAX]), "min_count": count}
            for count in (2, INT64_MAX, 2**64)
        ],
        "vllm_xargs": [{"key": INT64_MAX}],
    }
    body = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.2}
    body["prompt"] = sample_ids(1, 2, 3, 8, 33, 70)
    body["max_tokens"] = rng.choice([2, 3, 4])
    # vLLM's scheduler answers 500 if other masks leave a grammar no token.
    if rng.random() < 0.1 and not body.keys() & {"allowed_token_ids", "bad_words"}:
        body["structured_outputs"] = rng.choice([{"regex": "[0-9]{40}"}, {"choice": ["b", "cd"]}])
    return body | {"return_token_ids": True}


def read_engine_log(server):
    lines = (server.directory / "log").read_text().splitlines()
    return "\n".join([line for line in lines if "EngineCore pid" in line][-60:])


def send_requests(server, seeds, vocab_size):
    """Send one request for each seed from 16 clients, and count the replies by status."""

    def send_request(seed):
        body = build_request(seed, vocab_size)
        reply = requests.post(f"{server.url}/v1/completions", json=body, timeout=120)
        context = f"seed {seed}, {sorted(body)}: {reply.text[:500]}"
        assert reply.status_code in (200, 400), context
        if reply.ok and body.get("stream"):
            # A stream has status 200 before the request is validated.
            assert '"code": 500' not in reply.text and reply.text.endswith("[DONE]\n\n"), context
        elif reply.ok:
            token_ids = {i for choice in reply.json()["choices"] for i in choice["token_ids"]}
            assert token_ids and max(token_ids) < vocab_size, context
            if not body.keys() & {"min_tokens", "bad_words"}:
                assert token_ids <= set(body.get("allowed_token_ids", token_ids)), context
        return reply.status_code

    with ThreadPoolExecutor(16) as executor:
        try:
            statuses = Counter(executor.map(send_request, seeds))
        except AssertionError as error:
            error.add_note(read_engine_log(server))
            raise
    assert requests.get(f"{server.url}/health", timeout=60).ok
    return statuses
