"""vLLM's MoE layer on `weft.route` and `weft.experts`, for a vLLM without CPU kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from vllm_weft.compat.vllm_moe import OpaqueMoERunner, patch_compute_routing
from vllm_weft.layers.moe.routing import get_cpu_routing_config
from vllm_weft.layers.moe.support import get_unsupported_cpu_feature
from vllm_weft.ops.experts import SWIGLU_OAI, experts
from vllm_weft.ops.quantized_experts import quantized_experts
from vllm_weft.ops.route import SCORINGS, route
from vllm_weft.ops.weight_format import PackedWeight
from vllm_weft.selection.cpu_support import raise_unsupported


class WeftCpuMoERunner(OpaqueMoERunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        router = self.router
        if type(router) is not CPURouter or router.scoring_func not in SCORINGS:
            raise_unsupported(f"this model's expert routing ({type(router).__name__})")
        if router.custom_routing_function is None:
            # vLLM's CPU router computes softmax in the model's dtype, and drops a softmax's bias.
            patch_compute_routing(router, compute_routing)
            self.weft_ops = (route,)


def compute_routing(
    router: CPURouter, hidden_states: Tensor, logits: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    """Returns `topk_weights` and `topk_ids`."""
    return route.overload(logits, *get_cpu_routing_config(router, logits.shape[-1]))


class CpuExpertsMixin:
    """Runs this rank's experts. vLLM's runner does the routing, dispatch and combine."""

    is_monolithic = False
    moe: Any

    def get_weight(self, layer: Any, name: str) -> PackedWeight:
        """`name` is "w13" or "w2"."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        if feature := get_unsupported_cpu_feature(layer, self.moe):
            raise_unsupported(feature)
        w13 = self.get_weight(layer, "w13")
        is_plain = w13.scale is None and w13.bias is None and layer.activation.value != SWIGLU_OAI
        self.weft_ops = (experts if is_plain else quantized_experts,)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if layer.apply_router_weight_on_input:
            x, topk_weights = (x * topk_weights).to(x.dtype), torch.ones_like(topk_weights)
        w13, w2 = self.get_weight(layer, "w13"), self.get_weight(layer, "w2")
        inputs, activation = (x, topk_weights, topk_ids), layer.activation.value
        if self.weft_ops[0] is experts:
            return experts.overload(*inputs, w13.values, w2.values, activation, layer.expert_map)[0]
        weights = w13.values, w13.scale, w13.bias, *w2
        is_interleaved = activation == SWIGLU_OAI  # Its gate and up rows alternate.
        return quantized_experts.overload(
            *inputs, *weights, activation, layer.expert_map, int(is_interleaved)
        )


class WeftCpuMoEMethod(CpuExpertsMixin, UnquantizedFusedMoEMethod):
    def __init__(self, moe: Any) -> None:
        # vLLM's class would look for one of its own kernels.
        FusedMoEMethodBase.__init__(self, moe)
        self.unquantized_backend = UnquantizedMoeBackend.OOT

    def get_weight(self, layer: Any, name: str) -> PackedWeight:
        bias = getattr(layer, f"{name}_bias") if self.moe.has_bias else None
        return PackedWeight(getattr(layer, f"{name}_weight"), bias=bias)


def register_layers() -> None:
    MoERunner.register_oot(WeftCpuMoERunner)
    UnquantizedFusedMoEMethod.register_oot(WeftCpuMoEMethod)
