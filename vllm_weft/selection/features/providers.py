"""The norm and rotary kernels that vLLM's IR ops dispatch to, outside the passes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vllm_weft.ops.registry import get_backend_choices
from vllm_weft.ops.rms_norm import add_rms_norm_, rms_norm
from vllm_weft.ops.rotary_embedding import rotary_embedding
from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.compiler import get_max_captured_tokens, get_uncompiled_reason
from vllm_weft.selection.feature import Feature, Kind, LoadedModel, Probe
from vllm_weft.selection.features import probing, requirements
from vllm_weft.selection.features.attention_blocks import AttentionBlock, list_attention_blocks
from vllm_weft.selection.features.probing import PROVIDER
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def describe_norm(hidden_size: int) -> str:
    return f"a norm of size {hidden_size}"


def describe_rotary(head_size: int) -> str:
    return f"rotary heads of {head_size}"


class _Provider(Feature):
    kind = Kind.PROVIDER

    def is_forced(self) -> bool:
        choices = get_backend_choices()
        return choices.get(self.ops[0].name, choices.get("", "auto")) != "auto"

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        device_type = config.device_config.device_type
        reason = requirements.get_batch_invariance_reason() or requirements.get_reference_reason(
            self.ops[0], device_type
        )
        if reason or device_type != "cuda" or get_uncompiled_reason(config):
            return reason or Tokens()
        if config.quant_config:  # vLLM's passes look for that pair.
            return "Inductor fuses a norm with the quantization after it"
        # Any provider of this op also makes vLLM enable more of its passes.
        if self.ops[0] is rms_norm and not forced:
            return "Inductor fuses a norm with its neighbors"
        return Tokens()

    def _needs_cuda_graphs(self, model: LoadedModel) -> bool:
        """Outside them, Inductor's launches cost less than any eager call that could be timed."""
        is_compiled = not get_uncompiled_reason(model.config)
        return model.device_type == "cuda" and is_compiled and not self.is_forced()

    def get_model_reason(self, model: LoadedModel) -> str | None:
        if PROVIDER not in getattr(model.config.kernel_config.ir_op_priority, self.name):
            return "it is not among the op's providers"
        if self._needs_cuda_graphs(model) and not get_max_captured_tokens(model.config):
            return "in a compiled model it is faster only in CUDA graphs"
        return None

    def _create_probe(
        self, model: LoadedModel, shape: str, create_args: Callable[..., Sequence[Any]]
    ) -> Probe:
        """`create_args(builder)` gives the IR op's arguments."""
        config, tokens = model.config, Tokens()
        max_captured = get_max_captured_tokens(config) if model.device_type == "cuda" else 0
        counts = probing.list_token_counts(model, Tokens(1, 4096), 16)
        if 0 < max_captured < counts[-1]:
            counts = sorted({*counts, max_captured, max_captured + 1})
        if self._needs_cuda_graphs(model):
            tokens, counts = Tokens(1, max_captured), [n for n in counts if n <= max_captured]
        return Probe(
            shape, tokens, counts, functools.partial(self._create_case, model, create_args)
        )

    def _create_case(
        self,
        model: LoadedModel,
        create_args: Callable[..., Sequence[Any]],
        num_tokens: int,
        variant: str,
    ) -> Case:
        from vllm import ir

        # Equal seeds give each side equal buffers of its own.
        builders = [probing.CaseBuilder(model, num_tokens) for _ in range(3)]
        kernel_args, reference_args, baseline_args = map(create_args, builders)
        implementations = getattr(ir.ops, self.name).impls

        def run_reference() -> Any:
            args = (x.float() if _is_float_tensor(x) else x for x in reference_args)
            outputs = implementations["native"].impl_fn(*args)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            return [x.to(builders[0].dtype) for x in outputs]

        return builders[0].build(
            lambda index: implementations[PROVIDER].impl_fn(*kernel_args),
            run_reference,
            lambda index: probing.run_vllm_op(self.name, *baseline_args),
        )


def _list_vllm_layers(model: LoadedModel) -> list[Any]:
    """Without those that vllm-ascend has replaced, which call its kernels and not the IR ops."""
    from vllm.model_executor.custom_op import CustomOp

    return [
        module
        for module in model.modules
        if getattr(type(module), "forward_oot", None) is CustomOp.forward_oot
    ]


def list_norm_layers(model: LoadedModel) -> list[Any]:
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

    return [
        layer for layer in _list_vllm_layers(model) if isinstance(layer, RMSNorm | GemmaRMSNorm)
    ]


def _is_float_tensor(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


class NormProvider(_Provider):
    no_layer_reason = "the model does not use vLLM's RMSNorm"

    def __init__(self, has_residual: bool) -> None:
        self.has_residual = has_residual
        self.name = "fused_add_rms_norm" if has_residual else "rms_norm"
        self.ops = (add_rms_norm_ if has_residual else rms_norm,)

    def create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe]:
        from vllm.model_executor.layers.layernorm import GemmaRMSNorm

        layers = list_norm_layers(model)
        groups = probing.group_by_shape(layers, lambda layer: describe_norm(len(layer.weight)))
        main_shape = describe_norm(model.config.model_config.get_hidden_size())
        # A model with its own kernel for the main norms fuses those of its heads too.
        if main_shape not in groups and model.device_type == "cuda":
            return
        for shape, (layer, *_) in groups.items():
            if shape == main_shape or not self.has_residual:
                is_gemma = isinstance(layer, GemmaRMSNorm)
                create_args = functools.partial(self._create_args, layer, is_gemma)
                yield self._create_probe(model, shape, create_args)

    def _create_args(self, layer: Any, is_gemma: bool, builder: probing.CaseBuilder) -> Any:
        weight = layer.weight.data.to(builder.device)
        inputs = builder.randn(1 + self.has_residual, builder.num_tokens, len(weight))
        return *inputs, weight.float() + 1 if is_gemma else weight, layer.variance_epsilon, None


class RotaryProvider(_Provider):
    name, ops = "rotary_embedding", (rotary_embedding,)
    no_layer_reason = "the model does not use vLLM's RotaryEmbedding"

    def create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe]:
        # Other classes compute in PyTorch, or have their own kernel.
        from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

        layers: Any = [
            module
            for module in _list_vllm_layers(model)
            if getattr(type(module), "forward_native", None) is RotaryEmbedding.forward_native
        ]
        blocks = {block.rotary_emb: block for block in list_attention_blocks(model)}
        groups = probing.group_by_shape(layers, lambda layer: describe_rotary(layer.head_size))
        for shape, (layer, *_) in groups.items():
            create_args = functools.partial(_create_rotary_args, layer, blocks.get(layer))
            yield self._create_probe(model, shape, create_args)


def _create_rotary_args(
    layer: Any, block: AttentionBlock | None, builder: probing.CaseBuilder
) -> Any:
    head_counts = (block.attention.num_heads, block.attention.num_kv_heads) if block else (8, 1)
    sizes = [count * layer.head_size for count in head_counts]
    query, key = builder.randn_per_token(sum(sizes)).split(sizes, 1)
    cos_sin_cache = layer.cos_sin_cache[: builder.num_tokens + 1].to(query)
    positions = torch.remainder(builder.create_indices(len(query)) + 1, len(cos_sin_cache))
    return positions, query, key, layer.head_size, cos_sin_cache, layer.is_neox_style
