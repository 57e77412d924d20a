"""Which of vLLM's GPU routers `weft.route` replaces, and with which arguments."""

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from vllm_weft.layers.moe.routing import get_routing_config

NUM_EXPERTS = 16
BIAS = torch.zeros(NUM_EXPERTS)
BIASED = {"e_score_correction_bias": BIAS, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid"}
GROUPED = BIASED | {"num_expert_group": 4, "topk_group": 2}


@pytest.mark.parametrize(
    ("router_class", "options", "expected"),
    [
        (FusedTopKRouter, {"renormalize": False}, (3, "softmax", False, None, 1, 1, 1.0)),
        (FusedTopKBiasRouter, BIASED, (3, "sigmoid", True, BIAS, 1, 1, 2.5)),
        (GroupedTopKRouter, GROUPED, (3, "sigmoid", True, BIAS, 4, 2, 2.5)),
        (type("Subclass", (FusedTopKRouter,), {}), {}, None),
        (FusedTopKBiasRouter, BIASED | {"scoring_func": "sqrtsoftplus"}, None),
        (FusedTopKBiasRouter, BIASED | {"hash_indices_table": BIAS}, None),
        (FusedTopKBiasRouter, BIASED | {"num_fused_shared_experts": 1}, None),
        (GroupedTopKRouter, GROUPED | {"scoring_func": "softmax"}, None),
        (GroupedTopKRouter, GROUPED | {"num_expert_group": 5}, None),
        (GroupedTopKRouter, GROUPED | {"num_expert_group": NUM_EXPERTS}, None),
    ],
)
def test_routing_config(router_class, options, expected):
    router = router_class(top_k=3, global_num_experts=NUM_EXPERTS, **options)

    assert get_routing_config(router, NUM_EXPERTS) == expected


def test_router_with_a_vision_bias_is_not_replaced(monkeypatch):
    router = FusedTopKRouter(3, NUM_EXPERTS)
    monkeypatch.setattr(router, "bias_vl", BIAS)

    assert get_routing_config(router, NUM_EXPERTS) is None
