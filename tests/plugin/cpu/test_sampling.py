"""Draws follow the distribution, and masks agree with vLLM's own."""

import pytest
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from tests.plugin.cpu.support import assert_drawn_from
from vllm_weft.ops.sampling import gumbel_argmax, keep_likeliest

DRAWS = 40_000


@pytest.mark.parametrize("varied", ["seeds", "high bits of seeds", "positions"])
def test_draws_follow_the_softmax(varied):
    logits = torch.randn(70) * 1.5
    logits[::7] = -torch.inf
    counter, fixed = torch.arange(DRAWS), torch.full((DRAWS,), 5)
    seeds = {"seeds": counter, "high bits of seeds": counter << 32}.get(varied, fixed)
    positions = counter if varied == "positions" else fixed
    tokens = gumbel_argmax(logits.expand(DRAWS, -1), torch.ones(DRAWS), seeds, positions)
    assert_drawn_from(tokens, logits.softmax(-1))


def test_successive_draws_are_independent():
    seeds, flat = torch.arange(DRAWS), torch.zeros(DRAWS, 8)
    first, second = (
        gumbel_argmax(flat, torch.ones(DRAWS), seeds, torch.full_like(seeds, at)) for at in (9, 10)
    )
    assert_drawn_from(first * 8 + second, torch.full((64,), 1 / 64))


def test_the_tail_of_a_large_vocabulary_gets_its_share():
    draws, logits = 2000, torch.full((150_000,), -13.0)
    logits[0] = 0
    seeds = torch.arange(draws)
    tokens = gumbel_argmax(logits.expand(draws, -1), torch.ones(draws), seeds, seeds * 0)
    head = logits.softmax(-1)[0]
    assert_drawn_from(tokens.clamp(max=1), torch.stack((head, 1 - head)))


@pytest.mark.parametrize("fill", [-torch.inf, torch.nan, torch.inf])
def test_rows_without_a_distribution_still_give_a_token(fill):
    logits, ones = torch.full((2, 100), fill), torch.ones(2, dtype=torch.int64)
    keep_likeliest(logits, ones.int() * 5, torch.tensor([0.5, 1.0]))
    tokens = gumbel_argmax(logits, torch.tensor([0.0, 1.0]), ones, ones)
    assert ((tokens >= 0) & (tokens < 100)).all()


def test_masks_agree_with_vllms():
    logits = torch.randn(64, 3000) * 4
    top_k, top_p = torch.randint(1, 3001, (64,), dtype=torch.int32), torch.rand(64)
    for limits in ((top_k, None), (None, top_p), (top_k // 100 + 1, top_p)):
        expected, actual = apply_top_k_top_p_pytorch(logits.double(), *limits), logits.clone()
        keep_likeliest(actual, *limits)
        assert torch.equal(actual.double(), expected)
