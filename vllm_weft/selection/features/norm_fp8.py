"""Add, RMSNorm and dynamic FP8 quantization in one launch."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm_weft.compat.vllm_ops import run_rms_norm_per_token_quant
from vllm_weft.ops.rms_norm import rms_norm
from vllm_weft.ops.rms_norm_fp8 import FP8, add_rms_norm_fp8, get_unsupported_shape_reason
from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.feature import Feature, Kind, LoadedModel, Probe
from vllm_weft.selection.features import probing
from vllm_weft.selection.features.providers import describe_norm, list_norm_layers
from vllm_weft.selection.features.requirements import get_fp8_reason, get_gpu_kernel_reason
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class NormFp8(Feature):
    name, kind, ops = "norm_fp8", Kind.PASS, (add_rms_norm_fp8, rms_norm)
    supports_ranges = False

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        if not (config.quant_config or forced):
            return "the model is not quantized"
        reason = get_fp8_reason() or get_gpu_kernel_reason(config, forced, add_rms_norm_fp8)
        return reason or Tokens()

    def get_model_reason(self, model: LoadedModel) -> str | None:
        return get_unsupported_shape_reason(model.config.model_config.get_hidden_size(), 0)

    def create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe] | None:
        if model.device_type != "cuda":
            return None
        tokens = plan.get_range(self.name)
        counts = probing.list_token_counts(model, tokens, 64)
        config = model.config.model_config
        # Such as MLA's latent norms. A head's norm feeds attention, and no projection.
        sizes = {len(layer.weight) for layer in list_norm_layers(model)} - {config.get_head_size()}
        return (
            Probe(describe_norm(size), tokens, counts, functools.partial(_create_case, model, size))
            for size in sorted({config.get_hidden_size(), *sizes}, reverse=True)
        )


def _create_case(model: LoadedModel, hidden_size: int, num_tokens: int, variant: str) -> Case:
    builder = probing.CaseBuilder(model, num_tokens)
    x, residual = builder.randn(2, num_tokens, hidden_size)
    gamma, baseline_residual = builder.create_gamma(hidden_size), residual.clone()

    def run_baseline(index: int) -> Any:
        outputs = run_rms_norm_per_token_quant(x, gamma, 1e-6, FP8, None, baseline_residual)
        return outputs, baseline_residual

    return builder.build(
        lambda index: add_rms_norm_fp8(x, residual, gamma, 1e-6),
        lambda: add_rms_norm_fp8.reference(x, residual, gamma, 1e-6),
        run_baseline,
    )
