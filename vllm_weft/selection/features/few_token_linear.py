"""Projections of a few tokens, with the norm before them and the activation after them."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn import functional

from vllm_weft.compat.vllm_ops import run_gated_activation
from vllm_weft.ops.norm_linear import ACTIVATIONS, norm_linear
from vllm_weft.ops.rms_norm import rms_norm
from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.compiler import get_uncompiled_reason
from vllm_weft.selection.feature import Feature, Kind, LoadedModel, Probe
from vllm_weft.selection.features import probing
from vllm_weft.selection.features.requirements import (
    MAX_DECODE_TOKENS,
    get_gpu_kernel_reason,
    get_reference_reason,
)
from vllm_weft.selection.plan import DEFAULT_VARIANT, KernelPlan
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# From the names in a model's config to those of `norm_linear`.
_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


def describe_weight(weight: Tensor) -> str:
    return f"a {weight.shape[0]} x {weight.shape[1]} projection"


def run_vllm_projection(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """cuBLAS, and vLLM's kernel for the activation."""
    out = functional.linear(x, weight, bias)
    if activation and not out.is_cuda:
        gate, up = out.chunk(2, -1)
        return ACTIVATIONS[activation](gate) * up
    return run_gated_activation(out, activation) if activation else out


def _is_projection(module: nn.Module, model: LoadedModel) -> bool:
    from vllm.model_executor.layers.linear import LinearBase

    weight = getattr(module, "weight", None)
    return (
        isinstance(module, LinearBase | nn.Linear)
        and isinstance(weight, Tensor)
        and (weight.dim(), weight.dtype) == (2, model.config.model_config.dtype)
        and weight.device.type == model.device_type
        and weight.numel() > 0
    )


class FewTokenLinear(Feature):
    name, kind, ops = "few_token_linear", Kind.PASS, (norm_linear, rms_norm)
    no_layer_reason = "the model has no unquantized projection"

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        # --enforce-eager also turns CUDA graphs off, and is the cause to name.
        is_compiled = not get_uncompiled_reason(config)
        reason = get_gpu_kernel_reason(config, forced, norm_linear, needs_cuda_graphs=is_compiled)
        return reason or Tokens(1, MAX_DECODE_TOKENS)

    def create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe] | None:
        if get_reference_reason(norm_linear, model.device_type):
            return None
        tokens = plan.get_range(self.name)
        layers: Iterator[Any] = (
            module for module in model.modules if _is_projection(module, model)
        )
        groups = probing.group_by_shape(layers, lambda layer: describe_weight(layer.weight))
        return (_create_probe(model, shape, group, tokens) for shape, group in groups.items())


def _create_probe(model: LoadedModel, shape: str, layers: Sequence[Any], tokens: Tokens) -> Probe:
    counts = probing.list_token_counts(model, tokens, 2)
    create_case = functools.partial(_create_case, model, layers)
    if norm_linear.get_backend(model.device_type) != "triton":
        return Probe(shape, tokens, counts, create_case)
    from vllm_weft.ops.backends.triton import tiling

    weight = layers[0].weight
    uses_tensor_cores = any(not tiling.is_gemv(count, weight) for count in counts)
    variants = DEFAULT_VARIANT, *(tiling.TENSOR_CORE_VARIANTS if uses_tensor_cores else ())
    apply_variant = functools.partial(tiling.set_tensor_core_variant, *weight.shape)
    return Probe(shape, tokens, counts, create_case, variants, apply_variant)


def _find_fused_ops(model: LoadedModel, layer: Any) -> tuple[bool, str | None]:
    """Whether an add-norm precedes a layer of this kind, and the activation that follows it."""
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

    config = model.config.model_config
    has_norm = layer.weight.shape[1] == config.get_hidden_size() and not isinstance(
        layer, RowParallelLinear
    )
    sizes = layer.output_sizes if isinstance(layer, MergedColumnParallelLinear) else []
    if len(sizes) != 2 or sizes[0] != sizes[1]:
        return has_norm, None
    names = (getattr(config.hf_text_config, key, "") for key in ("hidden_act", "hidden_activation"))
    return has_norm, _ACTIVATIONS.get(next(filter(None, names), ""), "silu")


def _create_case(model: LoadedModel, layers: Sequence[Any], num_tokens: int, variant: str) -> Case:
    builder = probing.CaseBuilder(model, num_tokens)
    has_norm, activation = _find_fused_ops(model, layers[0])
    in_features = layers[0].weight.shape[1]
    x, residual = builder.randn(2, num_tokens, in_features)
    gamma, baseline_inputs = builder.create_gamma(in_features), (x.clone(), residual.clone())
    norm = (1e-6, gamma, residual) if has_norm else (None, None, None)

    def get_operands(index: int) -> tuple[Tensor, Tensor | None, str | None]:
        layer = layers[index % len(layers)]
        return layer.weight, layer.bias, activation

    def run_baseline(index: int) -> Any:
        if not has_norm:
            return run_vllm_projection(x, *get_operands(index))
        normed, residual_out = probing.run_vllm_op(
            "fused_add_rms_norm", *baseline_inputs, gamma, 1e-6
        )
        return run_vllm_projection(normed, *get_operands(index)), residual_out

    return builder.build(
        lambda index: norm_linear(x, *get_operands(index), *norm, False, True),
        lambda: norm_linear.reference(x, *get_operands(0), *norm),
        run_baseline,
    )
