"""The experts of an MoE layer on a GPU, for small and for very large batches."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vllm_weft.ops.experts import experts, get_max_decode_tokens
from vllm_weft.ops.norm_linear import norm_linear
from vllm_weft.ops.rms_norm import npu_add_rms_norm_bias
from vllm_weft.ops.route import route
from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.compiler import get_max_captured_tokens
from vllm_weft.selection.feature import Feature, Kind, LoadedModel, Probe
from vllm_weft.selection.features import probing
from vllm_weft.selection.features.requirements import MAX_DECODE_TOKENS, get_gpu_kernel_reason
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The grouped kernels' tiles are full from this many tokens for each expert.
PREFILL_MIN_TOKENS_PER_EXPERT = 128
# Outside CUDA graphs they are candidates sooner, since their launch overhead is far lower.
PREFILL_MIN_TOKENS_PER_EXPERT_UNCAPTURED = 32


def get_shape_ranges(config: "VllmConfig", num_experts: int, top_k: int) -> dict[str, Tokens]:
    """The candidates of one layer, which depend on the tokens that an expert gets."""
    ratio = num_experts / top_k
    uncaptured_start = max(
        get_max_captured_tokens(config) + 1, PREFILL_MIN_TOKENS_PER_EXPERT_UNCAPTURED * ratio
    )
    prefill = Tokens(int(min(PREFILL_MIN_TOKENS_PER_EXPERT * ratio, uncaptured_start)))
    decode = Tokens(1, get_max_decode_tokens(num_experts, top_k))
    return {MoeDecode.name: decode, MoePrefill.name: prefill, ExpertSumNorm.name: prefill}


def create_routing_inputs(builder: probing.CaseBuilder, moe_config: Any) -> tuple[Tensor, ...]:
    """The hidden states, the router logits and the input ids. No two logits of a token tie."""
    num_experts = moe_config.num_experts
    logits = (builder.create_permutations(num_experts) * (4 / num_experts) - 2).to(builder.dtype)
    input_ids = builder.create_indices(builder.num_tokens) % 2
    return builder.randn_per_token(moe_config.hidden_dim), logits, input_ids


class _ExpertsFeature(Feature):
    no_layer_reason = "the model has none of vLLM's standard MoE layers"

    def create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe]:
        for (shape, tokens), layers in probing.group_kernel_layers(model, plan, self.name).items():
            create_case = functools.partial(self._create_case, model, layers)
            yield Probe(shape, tokens, probing.list_token_counts(model, tokens, 2), create_case)

    def _create_case(
        self, model: LoadedModel, layers: Sequence[Any], num_tokens: int, variant: str
    ) -> Case:
        builder = probing.CaseBuilder(model, num_tokens)
        x, *routing = create_routing_inputs(builder, layers[0].moe_config)
        baseline_x = x.clone()
        return builder.build(
            lambda index: layers[index % len(layers)].run_kernels(x, *routing),
            lambda: layers[0].run_references(x, *routing),
            lambda index: layers[index % len(layers)].run_vllm_kernels(baseline_x, *routing),
        )


class MoeDecode(_ExpertsFeature):
    name, kind, ops = "moe_decode", Kind.LAYER, (route, experts, norm_linear)

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        return get_gpu_kernel_reason(config, forced, experts) or Tokens(1, MAX_DECODE_TOKENS)

    def _create_case(
        self, model: LoadedModel, layers: Sequence[Any], num_tokens: int, variant: str
    ) -> Case:
        """The layer computes its gate too. Fixed logits keep the routing out of its rounding."""
        case = super()._create_case(model, layers, num_tokens, variant)
        if not layers[0].has_plain_gate():
            return case
        builder = probing.CaseBuilder(model, num_tokens)
        x = builder.randn_per_token(layers[0].moe_config.hidden_dim)
        weights = [layer.gate.weight for layer in layers]

        def run_kernel(index: int) -> Any:
            weight = weights[index % len(weights)]
            return norm_linear(x, weight, constant_weight=True), case.run_kernel(index)

        def run_baseline(index: int) -> Any:
            assert case.run_baseline
            return x @ weights[index % len(weights)].T, case.run_baseline(index)

        return builder.build(
            run_kernel,
            lambda: (norm_linear.reference(x, weights[0]), case.run_reference()),
            run_baseline,
        )


class MoePrefill(_ExpertsFeature):
    name, kind, ops = "moe_prefill", Kind.LAYER, (route, experts)

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        return get_gpu_kernel_reason(config, forced, experts) or Tokens(MAX_DECODE_TOKENS + 1)


class ExpertSumNorm(_ExpertsFeature):
    name, kind, ops = "expert_sum_norm", Kind.PASS, (route, experts, npu_add_rms_norm_bias)
    no_layer_reason = "no MoE layer runs moe_prefill"
    supports_ranges = False

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        if not (config.model_config and config.model_config.is_moe):
            return "the model is not a mixture of experts"
        return MoePrefill().select(config, forced)

    def _create_case(
        self, model: LoadedModel, layers: Sequence[Any], num_tokens: int, variant: str
    ) -> Case:
        """The baseline is `moe_prefill` with vLLM's norm after it."""
        builder = probing.CaseBuilder(model, num_tokens)
        inputs = create_routing_inputs(builder, layers[0].moe_config)
        hidden_size = inputs[0].shape[1]
        # As large as the experts' output, which would otherwise vanish in the sum.
        scale = layers[0].run_references(*(x[:1] for x in inputs))[0].float().std()
        residual = builder.randn_per_token(hidden_size) * scale
        norm, baseline_residual = (builder.create_gamma(hidden_size), 1e-6), residual.clone()

        def run_baseline(index: int) -> Any:
            (output,) = layers[index % len(layers)].run_kernels(*inputs)
            return probing.run_vllm_op("fused_add_rms_norm", output, baseline_residual, *norm)

        return builder.build(
            lambda index: layers[index % len(layers)].run_kernels(*inputs, residual, *norm),
            lambda: layers[0].run_references(*inputs, residual, *norm),
            run_baseline,
        )
