"""vLLM's MoE layer on `weft.route` and `weft.experts`, for small and for very large batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.utils.flashinfer import is_flashinfer_autotuning

from vllm_weft.compat.vllm_moe import FastPathMoERunner
from vllm_weft.layers.moe import support
from vllm_weft.layers.moe.routing import RoutingConfig, get_routing_config, records_routing
from vllm_weft.layers.registry import replace_layer
from vllm_weft.ops.experts import experts
from vllm_weft.ops.norm_linear import norm_linear
from vllm_weft.ops.rms_norm import npu_add_rms_norm_bias
from vllm_weft.ops.route import route
from vllm_weft.selection.features.experts import ExpertSumNorm, MoeDecode, MoePrefill
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import Selection, restrict_range, to_range

# The arguments of `norm_linear` after the weight, which is constant.
_PLAIN_PROJECTION = None, None, None, None, None, False, True


class WeftMoERunner(FastPathMoERunner):
    decode_range = prefill_range = range(0)
    fused_norm_selection: Selection = "its kernels are not bound"
    _is_warmed_up = False

    @property
    def shape(self) -> str:
        config = self.moe_config
        backend = getattr(self.routed_experts.quant_method, "unquantized_backend", None)
        return (
            f"top-{config.experts_per_token} of {config.num_experts} experts of "
            f"{config.hidden_dim} x {config.intermediate_size_per_partition}"
            f"{', with a gate' if self.has_plain_gate() else ''}, routed by "
            f"{type(self.router).__name__}, on the {backend and backend.name} backend"
        )

    def has_plain_gate(self) -> bool:
        return support.has_plain_gate(self)

    def select_kernels(self, config: VllmConfig, plan: KernelPlan) -> dict[str, Selection]:
        decode, prefill, fused_norm = (
            plan.select_for_layer(name, self.shape, supported)
            for name, supported in support.get_supported_ranges(self, config).items()
        )
        if isinstance(prefill, str):
            fused_norm = prefill
        elif self.gate is not None and not self.has_plain_gate():
            fused_norm = "the gate runs inside vLLM's MoE op"
        else:
            fused_norm = restrict_range(fused_norm, prefill, MoePrefill.name)
        return {MoeDecode.name: decode, MoePrefill.name: prefill, ExpertSumNorm.name: fused_norm}

    def bind_kernels(self, config: VllmConfig, plan: KernelPlan) -> None:
        decode, prefill, self.fused_norm_selection = self.select_kernels(config, plan).values()
        self.decode_range, self.prefill_range = to_range(decode), to_range(prefill)
        self._fused_norm_range = to_range(self.fused_norm_selection)
        if not self.decode_range and not self.prefill_range:
            self.__class__ = MoERunner  # No kernel applies: restore vLLM's class.
            return
        # Outside vLLM's opaque op, a pass can fuse the gate with the preceding norm.
        is_gate_needed = self.decode_range or self._fused_norm_range
        self.has_external_gate = bool(is_gate_needed) and self.has_plain_gate()
        self._routing_config = get_routing_config(self.router, self.moe_config.num_experts)
        self._route, self._experts, self._experts_with_norm, self._norm_linear = (
            op.bind_lazily() for op in (route, experts, experts, norm_linear)
        )

    def forward(
        self, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if self.has_external_gate:
            router_logits = self._compute_logits(hidden_states)
        output: Tensor = super().forward(hidden_states, router_logits, *args, **kwargs)
        return output

    def _compute_logits(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or x.dim() != 2 or x.shape[0] not in self.decode_range:
            return functional.linear(x, self.gate.weight)
        logits: Tensor = self._norm_linear(x, self.gate.weight, *_PLAIN_PROJECTION)[0]
        return logits

    def forward_with_norm(
        self, x: Tensor, logits: Tensor, residual: Tensor, gamma: Tensor | None, epsilon: float
    ) -> list[Tensor]:
        if x.shape[0] in self._fused_norm_range and self.can_use_fast_path(x):
            return self.run_fast_path(x, logits, None, residual, gamma, epsilon)
        output, _, residual_out = npu_add_rms_norm_bias(
            self.run_opaque_op(x, logits), residual, gamma, None, epsilon
        )
        return [output, residual_out]

    def can_use_fast_path(self, hidden_states: Tensor) -> bool:
        num_tokens = hidden_states.shape[0]
        if num_tokens not in self.decode_range and num_tokens not in self.prefill_range:
            return False
        # After construction, a model may request unsummed expert outputs or replace the method.
        method = self.routed_experts.quant_method
        kernel = method.moe_kernel
        return (
            hidden_states.dim() == 2
            and not self.moe_config.should_defer_moe_finalize(num_tokens)
            and (kernel is None or getattr(kernel.fused_experts, "post_gemm2_hook", None) is None)
            and hasattr(method, "unquantized_backend")
        )

    def _select_experts(
        self,
        run_route: Callable[..., Any],
        config: RoutingConfig | None,
        x: Tensor,
        logits: Tensor,
        input_ids: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        if config is None or records_routing(self.router):
            return self.router.select_experts(x, logits, torch.int32, input_ids=input_ids)
        return run_route(logits, *config, get_moe_padding_mask(x.shape[0]))

    def _get_weight_args(self) -> tuple[Any, ...]:
        layer = self.routed_experts
        layout = support.W13_LAYOUTS[layer.quant_method.unquantized_backend.name]
        return layer.w13_weight, layer.w2_weight, layer.activation.value, layer.expert_map, *layout

    def run_fast_path(
        self, hidden_states: Tensor, router_logits: Tensor, input_ids: Tensor | None, *norm: Any
    ) -> list[Tensor]:
        """`norm` is empty, or the residual, gamma and epsilon of an add-norm to fuse."""
        layer = self.routed_experts
        self.ensure_quant_config()
        routing = self._route, self._routing_config, hidden_states, router_logits, input_ids
        inputs = hidden_states, *self._select_experts(*routing)
        if hidden_states.shape[0] in self.prefill_range and (
            not self._is_warmed_up
            or (
                layer.quant_method.unquantized_backend.name != "TRITON"
                and is_flashinfer_autotuning()
            )
        ):
            # vLLM sizes its workspace, and FlashInfer tunes its kernels, on the largest batch at
            # start-up. The token counts that fall back to vLLM need both.
            layer.forward_modular(*(tensor[: self.prefill_range.start - 1] for tensor in inputs))
            self._is_warmed_up = True
        run_experts = self._experts_with_norm if norm else self._experts
        outputs: list[Tensor] = run_experts(*inputs, *self._get_weight_args(), *norm)
        return outputs

    # Calibration compares the next three. They take the arguments of `run_fast_path`.

    def run_kernels(self, *args: Any) -> list[Tensor]:
        return self._run_ops(route, experts, *args)

    def run_references(self, *args: Any) -> list[Tensor]:
        return self._run_ops(route.reference, experts.reference, *args)

    def run_vllm_kernels(self, x: Tensor, logits: Tensor, input_ids: Tensor) -> Tensor:
        layer = self.routed_experts
        self.ensure_quant_config()
        dtype = layer.quant_method.topk_indices_dtype
        routing = self.router.select_experts(x, logits, dtype, input_ids=input_ids)
        output: Tensor = layer.forward_modular(x, *routing)
        return output

    def _run_ops(
        self,
        run_route: Callable[..., Any],
        run_experts: Callable[..., list[Tensor]],
        x: Tensor,
        logits: Tensor,
        input_ids: Tensor,
        *norm: Any,
    ) -> list[Tensor]:
        config = get_routing_config(self.router, logits.shape[-1])
        routing = self._select_experts(run_route, config, x, logits, input_ids)
        return run_experts(x, *routing, *self._get_weight_args(), *norm)


def register_layers() -> None:
    replace_layer(MoERunner, WeftMoERunner)
