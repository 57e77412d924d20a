"""The kernel plan: the one decision that layers, passes and the report all read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vllm_weft.ops.experts import get_max_decode_tokens
from vllm_weft.report.records import Tokens
from vllm_weft.selection import compiler, defaults
from vllm_weft.selection.ranges import (
    Selection,
    apply_settings,
    disable_range,
    is_forced,
    restrict_range,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The grouped kernels are faster from about this many tokens for each expert.
MOE_PREFILL_MIN_TOKENS_PER_EXPERT = 128
# Outside CUDA graphs they are faster sooner, since their launch overhead is far lower.
MOE_PREFILL_MIN_TOKENS_PER_EXPERT_UNCAPTURED = 32

# The features that layers run, compiled or not, with the reason to report if no layer has one.
LAYER_KERNELS = {
    "decode_attention": "no layer uses vLLM's FlashAttention backend",
    "moe_decode": "the model has none of vLLM's standard MoE layers",
    "moe_prefill": "the model has none of vLLM's standard MoE layers",
    "cpu_graph": "no layer uses the plugin's CPU attention backend",
}


@dataclass(frozen=True)
class KernelPlan:
    """Each feature's token range or disabled reason, under its name in settings and the report."""

    cpu_graph: Selection
    decode_attention: Selection
    moe_decode: Selection
    moe_prefill: Selection
    attention_prologue: Selection
    few_token_linear: Selection
    expert_sum_norm: Selection
    norm_fp8: Selection
    max_captured_tokens: int

    def restrict_to_moe_shape(self, num_experts: int, top_k: int) -> "KernelPlan":
        """The plan of one MoE layer, whose thresholds depend on the tokens that an expert gets."""
        ratio = num_experts / top_k
        uncaptured_start = max(
            self.max_captured_tokens + 1, MOE_PREFILL_MIN_TOKENS_PER_EXPERT_UNCAPTURED * ratio
        )
        prefill = Tokens(int(min(MOE_PREFILL_MIN_TOKENS_PER_EXPERT * ratio, uncaptured_start)))
        decode = Tokens(1, get_max_decode_tokens(num_experts, top_k))
        source = f"a layer with num_experts={num_experts} and top_k={top_k}"
        return replace(
            self,
            moe_decode=restrict_range(self.moe_decode, decode, source),
            moe_prefill=restrict_range(self.moe_prefill, prefill, source),
        )


def select_kernels(vllm_config: "VllmConfig") -> KernelPlan:
    platform = compiler.get_custom_compiler_platform()
    platform_reason = platform.no_kernel_reason if platform else None
    uncompiled_reason = compiler.get_uncompiled_reason(vllm_config)

    def select(name: str, select_default: Callable[["VllmConfig", bool], Selection]) -> Selection:
        def select_for_engine() -> Selection:
            selection = platform_reason or select_default(vllm_config, is_forced(name))
            return disable_range(selection, None if name in LAYER_KERNELS else uncompiled_reason)

        return apply_settings(name, select_for_engine)

    return KernelPlan(
        cpu_graph=select("cpu_graph", defaults.select_cpu_graph),
        decode_attention=select("decode_attention", defaults.select_decode_attention),
        moe_decode=select("moe_decode", defaults.select_moe_decode),
        moe_prefill=select("moe_prefill", defaults.select_moe_prefill),
        attention_prologue=select("attention_prologue", defaults.select_attention_prologue),
        few_token_linear=select("few_token_linear", defaults.select_few_token_linear),
        expert_sum_norm=select("expert_sum_norm", defaults.select_expert_sum_norm),
        norm_fp8=select("norm_fp8", defaults.select_norm_fp8),
        max_captured_tokens=compiler.get_max_captured_tokens(vllm_config),
    )
