"""Translates vLLM's routers into arguments of `weft.route`."""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from vllm_weft.compat import vllm_moe
from vllm_weft.ops.route import SCORINGS


class RoutingConfig(NamedTuple):
    """The arguments of `weft.route` that follow the logits, in order."""

    top_k: int
    scoring_func: str
    renormalize: bool
    e_score_correction_bias: Tensor | None = None
    num_expert_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1.0


def _create_config(router: Any, *, is_grouped: bool, is_plain: bool) -> RoutingConfig:
    """Plain top-k routing has no groups and no bias, and is not scaled."""
    common = router.top_k, router.scoring_func, router.renormalize
    if is_plain:
        return RoutingConfig(*common)
    num_groups, topk_group = (router.num_expert_group, router.topk_group) if is_grouped else (1, 1)
    bias = router.e_score_correction_bias
    return RoutingConfig(*common, bias, num_groups, topk_group, router.routed_scaling_factor)


def _has_valid_groups(num_experts: int, num_groups: int) -> bool:
    """If not, `GroupedTopKRouter` falls back to ungrouped top-k."""
    return num_experts > num_groups and num_experts % num_groups == 0


def records_routing(router: Any) -> bool:
    """Whether the router also stores its result, which vLLM turns on after the model has loaded."""
    return router.capture_fn is not None or vllm_moe.has_routing_replay(router)


def get_routing_config(router: Any, num_experts: int) -> RoutingConfig | None:
    """The equivalent of a GPU router, or None if the layer must call that router."""
    router_class = type(router)
    if (
        router_class not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter)
        or router.scoring_func not in SCORINGS
        or router.bias_vl is not None
    ):
        return None
    is_plain, is_grouped = router_class is FusedTopKRouter, router_class is GroupedTopKRouter
    config = _create_config(router, is_grouped=is_grouped, is_plain=is_plain)
    if is_plain:
        return config
    if (
        (config.num_expert_group, config.topk_group) != (1, 1)
        and config.scoring_func == "softmax"
        and config.e_score_correction_bias is not None
    ):
        return None  # vLLM rounds these scores before the top-k.
    if vllm_moe.has_hash_routing(router) or router.num_fused_shared_experts:
        return None
    return config if _has_valid_groups(num_experts, config.num_expert_group) else None


def get_cpu_routing_config(router: Any, num_experts: int) -> RoutingConfig:
    """The routing that vLLM's GPU routers compute for the options of a `CPURouter`."""
    has_bias, num_groups = router.e_score_correction_bias is not None, router.num_expert_group
    is_grouped = router.use_grouped_topk and num_groups is not None
    if is_grouped and num_groups > 1 and not _has_valid_groups(num_experts, num_groups):
        if not has_bias:  # This fallback always uses softmax.
            return RoutingConfig(router.top_k, "softmax", router.renormalize)
        is_grouped = False
    return _create_config(router, is_grouped=is_grouped, is_plain=not (is_grouped or has_bias))
