"""Decides whether, and for which token counts, an MoE layer runs on `weft.experts`."""

from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from vllm_weft.ops.experts import SWIGLU_ALPHA, SWIGLU_LIMIT, SWIGLU_OAI
from vllm_weft.ops.norm_linear import ACTIVATIONS
from vllm_weft.ops.quantized_experts import EXPERT_ACTIVATIONS
from vllm_weft.selection.features.experts import MoeDecode, get_shape_ranges
from vllm_weft.selection.ranges import Selection

# For each MoE backend: the interleave size of w13, and whether up rows precede gate rows.
W13_LAYOUTS = {
    "TRITON": (0, False),
    "FLASHINFER_CUTLASS": (0, True),
    "FLASHINFER_CUTEDSL": (32, True),
}


def get_supported_ranges(runner: Any, config: VllmConfig) -> dict[str, Selection]:
    """The token range of each MoE feature in one CUDA layer, or why the layer does not have it."""
    moe_config = runner.moe_config
    ranges = get_shape_ranges(config, moe_config.num_experts, moe_config.experts_per_token)
    reason = _get_unsupported_reason(runner)
    prefill_reason = "enable_expert_parallel=True is not supported" if moe_config.use_ep else None
    return {
        name: reason or (None if name == MoeDecode.name else prefill_reason) or tokens
        for name, tokens in ranges.items()
    }


def _get_unsupported_feature(routed_experts: Any, moe_config: Any) -> str | None:
    """A feature of the experts that `weft.experts` does not compute, or None."""
    if (activation := routed_experts.activation.value) not in ACTIVATIONS:
        return f"experts with activation={activation}"
    if moe_config.has_bias:
        return "experts with biases"
    for limit in (moe_config.swiglu_limit, getattr(routed_experts, "swiglu_limit", None)):
        if limit is not None:
            return f"experts with swiglu_limit={limit}"
    return None


def get_unsupported_cpu_feature(routed_experts: Any, moe_config: Any) -> str | None:
    """A feature of the experts that `weft.quantized_experts` does not compute, or None."""
    if (activation := routed_experts.activation.value) not in EXPERT_ACTIVATIONS:
        return f"experts with activation={activation}"
    sources = [routed_experts, moe_config]
    # vLLM's gpt-oss ignores its checkpoint's values, which transformers applies.
    if activation == SWIGLU_OAI and (vllm_config := get_current_vllm_config_or_none()):
        sources.append(vllm_config.model_config.hf_text_config)
    constants = {"swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_ALPHA, "swiglu_beta": 1}
    for name, constant in constants.items():
        for value in (getattr(source, name, None) for source in sources):
            if value is not None and (activation, value) != (SWIGLU_OAI, constant):
                return f"experts with {name}={value}"
    return None


def _get_unsupported_reason(runner: Any) -> str | None:
    layer, config = runner.routed_experts, runner.moe_config
    method = layer.quant_method
    if type(method) is not UnquantizedFusedMoEMethod:
        return f"quant_method={type(method).__name__} is not supported"
    if type(layer).forward_modular is not RoutedExperts.forward_modular:
        return f"{type(layer).__name__} overrides forward_modular"
    if (backend := method.unquantized_backend.name) not in W13_LAYOUTS:
        return f"the weight layout of the {backend} MoE backend is not supported"
    if config.in_dtype not in (torch.bfloat16, torch.float16):
        return f"dtype={config.in_dtype} is not supported"
    for name, value, is_unsupported in (
        ("data_parallel_size", config.dp_size, config.dp_size > 1),
        ("prefill_context_parallel_size", config.pcp_size, config.pcp_size > 1),
        ("is_sequence_parallel", True, config.is_sequence_parallel),
        ("enable_dbo", True, runner.enable_dbo),
        ("use_all2all_kernels", True, config.moe_parallel_config.use_all2all_kernels),
        ("enable_eplb", True, config.moe_parallel_config.enable_eplb),
        ("apply_router_weight_on_input", True, layer.apply_router_weight_on_input),
    ):
        if is_unsupported:
            return f"{name}={value} is not supported"
    feature = _get_unsupported_feature(layer, config)
    return f"{feature} are not supported" if feature else None


def has_plain_gate(runner: Any) -> bool:
    """Whether the router logits are exactly `x @ gate.weight.T`, in the activations' dtype."""
    gate = runner.gate
    return (
        type(gate) in (GateLinear, ReplicatedLinear)
        and type(gate.quant_method) is UnquantizedLinearMethod
        and gate.bias is None
        and gate.weight.dtype == runner.moe_config.in_dtype
        and getattr(gate, "out_dtype", None) in (None, gate.weight.dtype)
        and runner.shared_expert_gate is None
        and runner.routed_input_transform is None
        and runner.moe_config.hidden_dim == gate.weight.shape[1]
    )
