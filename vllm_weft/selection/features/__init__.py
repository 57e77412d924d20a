"""Every feature, and the candidate plan that they give for a config."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_weft.selection import compiler
from vllm_weft.selection.feature import Feature, Kind
from vllm_weft.selection.features import (
    attention_prologue,
    collectives,
    cpu_graph,
    decode_attention,
    expert_overlap,
    experts,
    few_token_linear,
    int8_collectives,
    memory,
    norm_fp8,
    providers,
)
from vllm_weft.selection.plan import KernelPlan, get_plan
from vllm_weft.selection.ranges import Selection, apply_settings, disable_range

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Calibration takes them in this order, so the largest gains come first.
FEATURES: dict[str, Feature] = {
    feature.name: feature
    for feature in (
        cpu_graph.CpuGraph(),
        experts.MoeDecode(),
        few_token_linear.FewTokenLinear(),
        decode_attention.DecodeAttention(),
        attention_prologue.AttentionPrologue(),
        providers.NormProvider(has_residual=True),
        providers.NormProvider(has_residual=False),
        providers.RotaryProvider(),
        norm_fp8.NormFp8(),
        experts.MoePrefill(),
        experts.ExpertSumNorm(),
        int8_collectives.Int8Collectives(),
        expert_overlap.ExpertOverlap(),
        collectives.SequenceParallel(),
        collectives.CollectiveOverlap(),
        memory.InPlace(),
        memory.MemoryOrder(),
        memory.PeakMemory(),
    )
}


def list_features(kind: Kind) -> list[Feature]:
    return [feature for feature in FEATURES.values() if feature.kind == kind]


def resolve_selection(
    name: str, kind: Kind, config: "VllmConfig", select: Callable[[], Selection]
) -> Selection:
    """Restrict a feature's own selection by the platform, the compiler and the settings."""

    def select_for_engine() -> Selection:
        platform = compiler.get_custom_compiler_platform()
        selection = platform.adapt_selection(name, config, select) if platform else select()
        reason = compiler.get_uncompiled_reason(config) if kind == Kind.PASS else None
        return disable_range(selection, reason)

    return select() if kind == Kind.PROVIDER else apply_settings(name, select_for_engine)


def resolve_plan(config: "VllmConfig") -> KernelPlan:
    """The candidates. Calibration can only narrow them."""

    def resolve(feature: Feature) -> Selection:
        return resolve_selection(
            feature.name, feature.kind, config, lambda: feature.select(config, feature.is_forced())
        )

    return KernelPlan({name: resolve(feature) for name, feature in FEATURES.items()})


def get_or_resolve_plan(config: "VllmConfig") -> KernelPlan:
    """The worker's plan. Outside a worker there is none, so this gives the candidates."""
    return get_plan() or resolve_plan(config)
