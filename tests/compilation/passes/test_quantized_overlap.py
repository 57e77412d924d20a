"""The overlap chunks quantized matmuls, with their buffers and scales."""

import functools
from unittest import mock

import pytest
import torch

from tests.compilation.overlapped import check_overlap
from tests.compilation.quantized_ops import LINEARS, MATMULS, QUANTIZERS
from tests.compilation.sharded import attention, rms_norm
from vllm_weft.compilation.overlap import quantized_matmuls

pytestmark = pytest.mark.slow


def check_layer(name, **options):
    def model(layers, x, extra):
        x = layers.all_reduce(LINEARS[name](attention(x), layers.matrix))
        return attention(LINEARS[name](rms_norm(x, layers.gamma, 1e-6), layers.matrix))

    with (
        mock.patch.multiple(quantized_matmuls, MATMULS=MATMULS, QUANTIZERS=QUANTIZERS),
        torch._inductor.config.patch(enable_auto_functionalized_v2=False),  # As vLLM sets it.
    ):
        return check_overlap(model, **options)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("name", ["kernel scales", "decomposed scales", "size_m"])
def test_matmuls_on_both_sides_of_a_collective_are_chunked(ranks, name, sharded):
    result, _ = ranks.run(2, functools.partial(check_layer, name, sharded=sharded))

    assert (result.outcome.rewrites, result.outcome.left_alone) == (1 + sharded, {})
    assert result.outcome.totals["chunked_matmuls"] == 2
    assert result.after["scaled_mm"] + result.after["sized_mm"] == 2 * 2
    assert not result.after["quantized_matmul"]


def test_scales_that_mix_tokens_are_computed_on_all_tokens(ranks):
    result, _ = ranks.run(2, check_layer, "reversed scales")

    assert (result.outcome.rewrites, result.after["flip"] + result.after["rev"]) == (0, 2)
