"""Routing and FP8 quantization against the vLLM kernels that they replace."""

import itertools

import pytest
import torch

from vllm_weft.ops.compare import assert_close
from vllm_weft.ops.rms_norm_fp8 import add_rms_norm_fp8
from vllm_weft.ops.route import SCORINGS, route

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("kind", "scoring"), [*itertools.product(("plain", "bias"), SCORINGS), ("groups", "sigmoid")]
)
@pytest.mark.parametrize("experts", [64, 128, 160])
def test_ties_break_as_in_vllm(kind, scoring, experts):
    from vllm.model_executor.layers.fused_moe.router import (
        fused_topk_bias_router,
        fused_topk_router,
        grouped_topk_router,
    )

    from vllm_weft.layers.moe.routing import get_routing_config

    logits = (torch.randn(256, experts, device="cuda") * 2).round().bfloat16()
    biased = {
        "e_score_correction_bias": torch.randint(3, (experts,), device="cuda") / 4,
        "routed_scaling_factor": 2.5,
    }
    if kind == "plain":
        router = fused_topk_router.FusedTopKRouter(8, experts, scoring)
    elif kind == "bias":
        router = fused_topk_bias_router.FusedTopKBiasRouter(
            8, experts, scoring_func=scoring, **biased
        )
    else:
        router = grouped_topk_router.GroupedTopKRouter(
            8, experts, 8, 4, scoring_func=scoring, **biased
        )
    actual, expected = (
        route(logits, *get_routing_config(router, experts)),
        router.select_experts(logits, logits),
    )
    dense = [
        torch.zeros_like(logits).float().scatter(1, ids.long(), w) for w, ids in (actual, expected)
    ]
    assert torch.equal(dense[0] > 0, dense[1] > 0)
    torch.testing.assert_close(*dense)


@pytest.mark.parametrize(
    "layout",
    [{}, {"column_major_scales": True}, {"column_major_scales": True, "tma_aligned_scales": True}],
)
@pytest.mark.parametrize("power_of_2", [False, True])
def test_group_quantization_is_fused_and_matches(layout, power_of_2):
    from vllm import ir
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    from tests.compilation.passes.graphs import compile_with_pass
    from vllm_weft.compilation.passes.norm_fp8 import NormFp8

    def model(x, residual, gamma):
        y, total = ir.ops.fused_add_rms_norm(x, residual, gamma, 1e-5)
        return *per_token_group_quant_fp8(y, 128, use_ue8m0=power_of_2, **layout), total

    # In fp32 the norm is not rounded on either path, so scales agree even when rounded up.
    args = [torch.randn(shape, device="cuda") for shape in ((7, 1024), (7, 1024), (1024,))]
    args[0][3] = args[1][3] = 0
    results, outcome, graph = compile_with_pass(NormFp8, model, *args)
    assert outcome.rewrites == 1 and add_rms_norm_fp8.overload in graph
    for actual, expected in zip(results, model(*args), strict=True):
        assert actual.stride() == expected.stride()
        assert_close(actual, expected)
