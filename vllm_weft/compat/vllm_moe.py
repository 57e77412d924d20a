"""Private names of vLLM's MoE runner and routers, behind hooks with public names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder


class OpaqueMoERunner(MoERunner):
    """Keeps the layer one op in the graph, as on a GPU. On a CPU, vLLM would trace into it."""

    def _select_forward(self) -> Callable[..., Any]:
        ops = torch.ops.vllm
        return ops.moe_forward if self._shared_experts is None else ops.moe_forward_shared


class FastPathMoERunner(MoERunner):
    """A runner whose subclass may compute the routed experts, and the gate, itself."""

    # Whether `forward` has computed the router logits already, outside vLLM's opaque op.
    has_external_gate = False

    def can_use_fast_path(self, hidden_states: Tensor) -> bool:
        raise NotImplementedError

    def run_fast_path(
        self, hidden_states: Tensor, router_logits: Tensor, input_ids: Tensor | None
    ) -> list[Tensor]:
        """The routed experts' weighted sum, as the only element."""
        raise NotImplementedError

    def run_opaque_op(self, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
        """The body of `vllm.moe_forward`, for a layer without shared experts."""
        output: Tensor = self._forward_impl(hidden_states, router_logits, None)
        return output

    def ensure_quant_config(self) -> None:
        self.routed_experts._ensure_moe_quant_config_init()

    def _forward_impl(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
    ) -> Any:
        arguments = hidden_states, router_logits, shared_experts_input, input_ids
        if not self.has_external_gate:
            return super()._forward_impl(*arguments)
        # The parent's steps without the gate, and without the dispatch, which needs DP or PCP.
        self.ensure_quant_config()
        shared = self._shared_experts
        overlapping = shared is not None and shared.maybe_forward_async(shared_experts_input)
        return self._maybe_combine(*self._apply_quant_method(*arguments, overlapping))

    def _apply_quant_method(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
        shared_experts_overlapping: bool = False,
        hidden_states_scale: Tensor | None = None,
    ) -> tuple[Tensor | None, Any]:
        if not self.can_use_fast_path(hidden_states):
            return super()._apply_quant_method(
                hidden_states,
                router_logits,
                shared_experts_input,
                input_ids,
                shared_experts_overlapping,
                hidden_states_scale,
            )
        self._maybe_apply_shared_experts(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
        (output,) = self.run_fast_path(hidden_states, router_logits, input_ids)
        if shared_experts_overlapping:
            self._shared_experts.wait()
        return None if self._shared_experts is None else self._shared_experts.output, output


def has_routing_replay(router: Any) -> bool:
    return router._routing_replay_out is not None


def has_hash_routing(router: Any) -> bool:
    """Only `FusedTopKBiasRouter` has the table."""
    return getattr(router, "_hash_indices_table", None) is not None


def patch_compute_routing(router: Any, function: Callable[..., tuple[Tensor, Tensor]]) -> None:
    """Have one router call `function(router, hidden_states, router_logits, ...)`."""
    router._compute_routing = functools.partial(function, router)
