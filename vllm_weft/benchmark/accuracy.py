"""Compares an engine's logprobs with a baseline's, on prompts that reach each token range."""

import contextlib
import io
import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from vllm_weft import settings
from vllm_weft.benchmark.engine import Engine, EngineSpec
from vllm_weft.benchmark.process import EngineError
from vllm_weft.report.records import ReportRecord, Tokens
from vllm_weft.report.summary import BACKBONE, Feature

# The limit on a case's mean absolute logprob difference, in nats.
FP32_TOLERANCE, HALF_TOLERANCE = 0.002, 0.15
# The limit on any one difference, as a multiple of that. In 16 bits, rounding changes some
# tokens' experts.
MAX_DIFFERENCE_FACTOR = 20
# Odd, so that tensor-parallel shards and CUDA graphs need padding.
_PREFERRED_NUM_TOKENS = 65
_NUM_OUTPUT_TOKENS = 8
_TEXT = (
    "The river rises in the mountains and flows south for nine hundred kilometres. In spring the "
    "snow melts, and the water covers the fields on both banks. Farmers plant rice when it "
    "recedes. A railway has followed the valley since 1874, and it crosses the river eleven "
    "times. Most of the freight is timber, grain and cement. The largest city has a university, "
    "two hospitals and a harbour, from which ferries leave every hour. "
)


class Scores(NamedTuple):
    """For each token of a sequence but the first: its logprob, and whether it is the likeliest."""

    logprobs: list[float]
    is_greedy: list[bool]


@dataclass
class Case:
    """Requests whose prompts share one step. Each completion is from `Driver.generate`."""

    name: str
    completions: list[dict[str, Any]]


def run_cases(engine: Engine, answer: dict[str, Any], max_model_len: int) -> list[Case]:
    """`answer`, then a prefill step in each of the report's token ranges, with decode steps."""
    # The baseline takes a prompt and its output as one prompt, and generates one more token.
    max_prompt_len = max(max_model_len - _NUM_OUTPUT_TOKENS - 1, 1)
    text = engine.call("encode_text", _TEXT)
    limits = {"tokens": max_model_len - 1 - answer["prompt_tokens"], "logprobs": max_model_len - 2}
    cases = [Case("the prompt", [answer | {key: answer[key][:n] for key, n in limits.items()}])]
    for tokens in split_ranges(engine.report):
        num_tokens = min(max(tokens.start, _PREFERRED_NUM_TOKENS), tokens.end or tokens.start)
        token_ids = [text[index % len(text)] for index in range(num_tokens)]
        starts = range(0, num_tokens, max_prompt_len)
        prompts = [token_ids[start : start + max_prompt_len] for start in starts]
        completions = engine.call("generate", prompts, _NUM_OUTPUT_TOKENS, True)
        cases.append(Case(f"{num_tokens} prompt tokens", completions))
    return cases


def split_ranges(report: Iterable[ReportRecord]) -> list[Tokens]:
    """The token ranges within which the same features run."""
    ranges = [record["range"] for record in report if record["model"] == BACKBONE]
    starts = sorted({bound for start, end in ranges for bound in (start, end + 1)})
    return [Tokens(start, next_start - 1) for start, next_start in itertools.pairwise(starts)]


def score_with_stock_vllm(spec: EngineSpec, sequences: Sequence[list[int]]) -> list[Scores]:
    with Engine(replace(spec, env={settings.DISABLE.name: "1"})) as engine:
        return [Scores(*engine.call("score_tokens", sequence)) for sequence in sequences]


def score_with_transformers(
    load_options: dict[str, Any], sequences: Sequence[list[int]]
) -> list[Scores]:
    """In fp32, on dequantized weights. `load_options` are the arguments of `from_pretrained`."""
    import torch
    from compressed_tensors.quantization import disable_quantization
    from transformers import AutoModelForCausalLM

    try:
        # The quantization libraries draw progress bars, also in the first forward pass.
        with contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            model = AutoModelForCausalLM.from_pretrained(**load_options, dtype=torch.float32).eval()
            model(torch.tensor([sequences[0][:1]]))
    except (ImportError, OSError, ValueError) as error:
        raise EngineError(f"--check needs a model that transformers loads: {error}") from None
    model.apply(disable_quantization)  # Of the activations, which the CPU platform leaves as is.
    scores = []
    for token_ids in map(torch.tensor, sequences):
        with torch.no_grad():
            logprobs = model(token_ids[None, :-1]).logits[0].log_softmax(-1)
        selected = logprobs.gather(1, token_ids[1:, None])[:, 0]
        scores.append(Scores(selected.tolist(), (selected == logprobs.amax(1)).tolist()))
    return scores


def compare_cases(
    cases: Sequence[Case],
    score: Callable[[Sequence[list[int]]], Sequence[Scores]],
    tolerance: float,
) -> dict[str, Any]:
    """The baseline scores the engine's own tokens, so every position is comparable.

    The decode steps of all cases are judged together. The first case is the user's, and only its
    answer counts: in 16 bits, the logprobs of a chat template's tokens can differ by several nats.
    """
    requests = [(case.name, completion) for case in cases for completion in case.completions]
    scores = score([request["prompt_token_ids"] + request["tokens"] for _, request in requests])
    differences: dict[str, list[float]] = {case.name: [] for case in cases} | {"decode steps": []}
    for (name, completion), expected in zip(requests, scores, strict=True):
        pairs = zip(completion["logprobs"], expected.logprobs, strict=True)
        # A NaN on either side must fail the comparison.
        values = [abs(a - b) if math.isfinite(a - b) else sys.float_info.max for a, b in pairs]
        num_prefilled = completion["prompt_tokens"]
        if name == cases[0].name:
            differences["decode steps"] += values[num_prefilled - 1 :]
        else:
            differences[name] += values[:num_prefilled]
            differences["decode steps"] += values[num_prefilled:]
    rows = [_judge_case(name, values, tolerance) for name, values in differences.items() if values]
    return {
        "ok": all(row["ok"] for row in rows),
        "tolerance": tolerance,
        "same_tokens": all(scores[0].is_greedy[requests[0][1]["prompt_tokens"] - 1 :]),
        "logprobs_compared": sum(row["logprobs_compared"] for row in rows),
        "largest_difference": max(row["largest_difference"] for row in rows),
        "cases": rows,
    }


def _judge_case(name: str, differences: list[float], tolerance: float) -> dict[str, Any]:
    mean, largest = statistics.mean(differences), max(differences)
    return {
        "case": name,
        "ok": mean <= tolerance and largest <= MAX_DIFFERENCE_FACTOR * tolerance,
        "logprobs_compared": len(differences),
        "mean_difference": mean,
        "largest_difference": largest,
    }


def find_unreached_ranges(
    features: Iterable[Feature], step_counts: Sequence[tuple[int, int]]
) -> list[str]:
    """The features' ranges that contain the token count of no step."""
    return [
        f"{feature.label} for {tokens} tokens"
        for feature in features
        for tokens in feature.ranges
        if feature.model == BACKBONE
        and not replace(feature, ranges=[tokens]).count_steps(step_counts)
    ]
