"""vLLM's MoE layer on `weft.route` and `weft.experts`, for small and for very large batches."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.utils.flashinfer import is_flashinfer_autotuning

from vllm_weft.compat.vllm_moe import FastPathMoERunner
from vllm_weft.layers.moe import support
from vllm_weft.layers.moe.routing import get_routing_config
from vllm_weft.layers.registry import replace_layer
from vllm_weft.ops.experts import experts
from vllm_weft.ops.norm_linear import norm_linear
from vllm_weft.ops.rms_norm import npu_add_rms_norm_bias
from vllm_weft.ops.route import route
from vllm_weft.selection.plan import select_kernels
from vllm_weft.selection.ranges import Selection, to_range


class WeftMoERunner(FastPathMoERunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        plan = select_kernels(get_current_vllm_config())
        self.kernel_selections = support.select_moe_kernels(self, plan)
        self.decode_range = to_range(self.kernel_selections["moe_decode"])
        self.prefill_range = to_range(self.kernel_selections["moe_prefill"])
        # Outside vLLM's opaque op, a pass can fuse the gate with the preceding norm.
        self.has_external_gate = bool(self.decode_range) and support.has_plain_gate(self)
        self._is_warmed_up = False
        if not self.decode_range and not self.prefill_range:
            self.__class__ = MoERunner  # No kernel applies: restore vLLM's class.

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
        logits: Tensor = norm_linear(x, self.gate.weight, constant_weight=True)[0]
        return logits

    def _receives_logits(self) -> bool:
        """Whether the opaque op's `router_logits` argument holds the logits."""
        return self.has_external_gate or self.gate is None

    def select_fused_norm(self) -> Selection:
        if not self._receives_logits():
            return "the gate runs inside vLLM's MoE op"
        return self.kernel_selections["moe_prefill"]

    def forward_with_norm(
        self, x: Tensor, logits: Tensor, residual: Tensor, gamma: Tensor | None, epsilon: float
    ) -> list[Tensor]:
        if self.can_use_fast_path(x) and self._receives_logits():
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
        self, x: Tensor, logits: Tensor, input_ids: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        config = get_routing_config(self.router, logits.shape[-1])
        if config is None:
            return self.router.select_experts(x, logits, torch.int32, input_ids=input_ids)
        return route(logits, *config, get_moe_padding_mask(x.shape[0]))

    def run_fast_path(
        self, hidden_states: Tensor, router_logits: Tensor, input_ids: Tensor | None, *norm: Any
    ) -> list[Tensor]:
        """`norm` is empty, or the residual, gamma and epsilon of an add-norm to fuse."""
        layer = self.routed_experts
        backend = layer.quant_method.unquantized_backend.name
        self.ensure_quant_config()
        inputs = hidden_states, *self._select_experts(hidden_states, router_logits, input_ids)
        if hidden_states.shape[0] in self.prefill_range and (
            not self._is_warmed_up or (backend != "TRITON" and is_flashinfer_autotuning())
        ):
            # vLLM sizes its workspace, and FlashInfer tunes its kernels, on the largest batch at
            # start-up. The token counts that fall back to vLLM need both.
            layer.forward_modular(*(tensor[: self.prefill_range.start - 1] for tensor in inputs))
            self._is_warmed_up = True
        outputs: list[Tensor] = experts(
            *inputs,
            layer.w13_weight,
            layer.w2_weight,
            layer.activation.value,
            layer.expert_map,
            *support.W13_LAYOUTS[backend],
            *norm,
        )
        return outputs


def register_layers() -> None:
    replace_layer(MoERunner, WeftMoERunner)
