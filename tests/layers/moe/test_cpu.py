"""The CPU MoE layer's routing against vLLM's GPU router, with its CUDA kernels in PyTorch."""

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

from vllm_weft.layers.moe.cpu import compute_routing


def select_topk(
    gating_output, topk, renormalize, scoring_func="softmax", e_score_correction_bias=0, **_
):
    scores = gating_output.softmax(-1) if scoring_func == "softmax" else gating_output.sigmoid()
    topk_ids = (scores + e_score_correction_bias).topk(topk).indices
    topk_weights = scores.gather(1, topk_ids)
    return topk_weights / (topk_weights.sum(-1, keepdim=True) if renormalize else 1), topk_ids


@pytest.mark.parametrize("num_experts", [4, 8, 12, 16, 20])
@pytest.mark.parametrize("scoring_func", ["softmax", "sigmoid"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_routing_in_8_groups_matches_the_gpu_router(
    monkeypatch, num_experts, scoring_func, has_bias
):
    monkeypatch.setattr(grouped_topk_router, "fused_topk_bias", select_topk)
    monkeypatch.setattr(
        grouped_topk_router, "fused_topk", lambda **kwargs: (*select_topk(**kwargs), None)
    )
    options = {
        "top_k": 3,
        "global_num_experts": num_experts,
        "num_expert_group": 8,
        "topk_group": 2,
        "scoring_func": scoring_func,
        "routed_scaling_factor": 2.5,
        "e_score_correction_bias": torch.randn(num_experts) if has_bias else None,
    }
    logits = torch.randn(20, num_experts)

    def to_dense(topk_weights, topk_ids):
        return torch.zeros_like(logits).scatter(1, topk_ids.long(), topk_weights)

    gpu_router = grouped_topk_router.GroupedTopKRouter(**options)
    with torch.compiler.set_stance("force_eager"):
        expected = gpu_router._compute_routing(logits, logits, None)
    actual = compute_routing(CPURouter(use_grouped_topk=True, **options), logits, logits)
    torch.testing.assert_close(to_dense(*actual), to_dense(*expected))
