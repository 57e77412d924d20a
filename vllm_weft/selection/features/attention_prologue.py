"""QK-norm, rotary and the KV-cache write in one launch."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vllm_weft.compat.vllm_layers import get_kv_scales
from vllm_weft.compat.vllm_ops import FUSED_QK_NORM_HEAD_SIZES, run_fused_qk_norm_rope
from vllm_weft.ops.attention_prologue import attention_prologue
from vllm_weft.ops.rms_norm_fp8 import FP8
from vllm_weft.ops.rotary_embedding import rotated
from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.feature import Feature, Kind, LoadedModel, Probe
from vllm_weft.selection.features import probing, requirements
from vllm_weft.selection.features.attention_blocks import AttentionBlock, list_attention_blocks
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3")
_NUM_POSITIONS = 61


class PrologueCompatible:
    """As a direct base, marks an attention implementation that `attention_prologue` supports.

    Its cache is `[num_blocks, num_kv_heads, block_size, 2 * head_size]`, and a decoder reads keys
    and values only there.
    """


def _is_supported_backend(impl_class: type) -> bool:
    """Support is by exact class, since a subclass may read the keys that attention is passed."""
    if PrologueCompatible in impl_class.__bases__:
        return True
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    return impl_class in (FlashAttentionImpl, TritonAttentionImpl)


def get_unsupported_layer_reason(layer: Any) -> str | None:
    if not _is_supported_backend(type(layer.impl)):
        return f"the cache layout of {type(layer.impl).__name__} is not supported"
    if layer.attn_type != "decoder":
        return "it is not a decoder's self-attention"
    if layer.kv_cache_dtype not in _CACHE_DTYPES:
        return f"no kernel for a {layer.kv_cache_dtype} cache"
    return "head_size_v differs from head_size" if layer.head_size != layer.head_size_v else None


def describe_heads(layer: Any) -> str:
    """`layer` is an attention layer or its implementation."""
    return f"attention with {layer.num_heads}/{layer.num_kv_heads} heads of {layer.head_size}"


class AttentionPrologue(Feature):
    name, kind, ops = "attention_prologue", Kind.PASS, (attention_prologue, rotated)
    no_layer_reason = "the model has none of vLLM's standard attention layers"
    supports_ranges = False

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        if reason := requirements.get_batch_invariance_reason():
            return reason
        parallel = config.parallel_config
        if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
            return "context parallelism is not supported"
        if config.cache_config.cache_dtype.startswith("fp8") and (
            reason := requirements.get_fp8_reason()
        ):
            return reason
        device_type = config.device_config.device_type
        reason = requirements.get_reference_reason(attention_prologue, device_type)
        return reason if reason and not forced else Tokens()

    def get_model_reason(self, model: LoadedModel) -> str | None:
        reasons = [get_unsupported_layer_reason(b.attention) for b in list_attention_blocks(model)]
        return reasons[0] if reasons and all(reasons) else None

    def create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe]:
        blocks = list_attention_blocks(model)
        supported = (block for block in blocks if not get_unsupported_layer_reason(block.attention))
        groups = probing.group_by_shape(supported, lambda block: describe_heads(block.attention))
        counts = probing.list_token_counts(model, Tokens(1, 4096), 64)
        for shape, (block, *_) in groups.items():
            yield Probe(shape, Tokens(), counts, functools.partial(_create_case, model, block))


def _create_rotary_args(builder: probing.CaseBuilder, block: AttentionBlock) -> tuple[Any, ...]:
    """The positions, `cos_sin_cache` and `is_neox`. transformers' models have no rotary layer."""
    head_size = block.attention.head_size
    rotary_dim = min(getattr(block.rotary_emb, "rotary_dim", head_size), head_size)
    angles = builder.randn(_NUM_POSITIONS, rotary_dim // 2)
    return (
        builder.create_indices(builder.num_tokens) % _NUM_POSITIONS,
        torch.cat((angles.cos(), angles.sin()), -1),
        getattr(block.rotary_emb, "is_neox_style", True),
    )


def _create_case(model: LoadedModel, block: AttentionBlock, num_tokens: int, variant: str) -> Case:
    builder, layer = probing.CaseBuilder(model, num_tokens), block.attention
    head_size, block_size = layer.head_size, model.config.cache_config.block_size
    head_counts = layer.num_heads, layer.num_kv_heads, layer.num_kv_heads
    qkv = builder.randn_per_token(sum(head_counts), head_size)
    has_norm = block.q_norm is not None
    gammas = [builder.create_gamma(head_size) if has_norm else None for _ in "qk"]
    positions, cos_sin_cache, is_neox = _create_rotary_args(builder, block)
    slot_mapping = builder.create_indices(num_tokens).flip(0)
    is_fp8 = layer.kv_cache_dtype.startswith("fp8")
    scales = get_kv_scales(layer) if is_fp8 else (None, None)
    initial_cache = builder.create_kv_cache(-(-num_tokens // block_size), layer, block_size)
    kernel_cache, reference_cache, baseline_cache = (
        initial_cache.to(FP8 if is_fp8 else builder.dtype, copy=True) for _ in range(3)
    )
    baseline_qkv = qkv.clone()

    def run_op(op: Any, kv_cache: Tensor, index: int = 0) -> Any:
        query, key, value = qkv.split(head_counts, 1)
        query_out = query.new_empty(query.shape)
        rotary_args = positions, cos_sin_cache, is_neox, (), False
        norm_args = *gammas, 0.0, 1e-6
        op(
            *(query_out, None, query, key, value),
            *(*norm_args, *rotary_args, kv_cache, slot_mapping, *scales),
        )
        return query_out, kv_cache

    def run_baseline(index: int) -> Any:
        """Two launches, which is the fewest that vLLM's kernels or Inductor's take."""
        query, key, value = baseline_qkv.split(head_counts, 1)
        if has_norm and qkv.is_cuda and head_size in FUSED_QK_NORM_HEAD_SIZES:
            rotary_args = cos_sin_cache, is_neox, positions
            inputs = baseline_qkv.flatten(1), *head_counts, head_size, 1e-6, *gammas
            run_fused_qk_norm_rope(*inputs, *rotary_args)
        else:
            if has_norm:
                query, key = (
                    probing.run_vllm_op("rms_norm", x, gamma, 1e-6, None)
                    for x, gamma in zip((query, key), gammas, strict=True)
                )
            query, key = probing.run_vllm_op(
                "rotary_embedding", positions, query, key, head_size, cos_sin_cache, is_neox
            )
        kv_cache = baseline_cache.view(torch.uint8) if is_fp8 else baseline_cache
        layer.impl.do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        return query, baseline_cache

    case = builder.build(
        functools.partial(run_op, attention_prologue, kernel_cache),
        functools.partial(run_op, attention_prologue.reference, reference_cache),
        run_baseline,
    )
    # vLLM splits its piecewise graphs at the cache write.
    has_full_graphs = model.config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return replace(case, is_captured=case.is_captured and has_full_graphs)
