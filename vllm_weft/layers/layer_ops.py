"""Ops that find their layer or their kernel at run time. Passes insert them for warm starts too."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import get_layer_from_name
from vllm.utils.torch_utils import LayerNameType, direct_register_custom_op

from vllm_weft.compat.vllm_layers import get_kv_scales, resolve_layer_name
from vllm_weft.layers.interfaces import SupportsFusedNorm
from vllm_weft.ops.attention_prologue import attention_prologue
from vllm_weft.ops.norm_linear import norm_linear
from vllm_weft.ops.registry import LIBRARY
from vllm_weft.ops.rms_norm import npu_add_rms_norm_bias, rms_norm
from vllm_weft.ops.rms_norm_fp8 import FP8
from vllm_weft.selection.features.few_token_linear import run_vllm_projection


def layer_prologue(
    query_out: Tensor,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    query_gamma: Tensor | None,
    key_gamma: Tensor | None,
    gamma_offset: float,
    epsilon: float,
    positions: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    sections: Sequence[int],
    interleaved: bool,
    layer_name: LayerNameType,
) -> None:
    """`attention_prologue` on the layer's cache. A layer that reads another's cache has no key."""
    _, layer, kv_cache, slot_mapping = get_attention_context(resolve_layer_name(layer_name))
    num_tokens, _, head_size = query.shape
    scales: tuple[Tensor | None, Tensor | None] = None, None
    if key is None or value is None:
        key = value = query[:, :0]
        slot_mapping = None
    if slot_mapping is None:  # Nothing to write, as in vLLM's profiling run.
        kv_cache, slot_mapping = (
            query.new_empty((0, key.shape[1], 16, 2 * head_size)),
            positions.new_empty(0),
        )
    elif kv_cache.dtype != query.dtype:
        kv_cache, scales = kv_cache.view(FP8), get_kv_scales(layer)
    arguments = (
        *(query_out, None, query, key, value, query_gamma, key_gamma, gamma_offset, epsilon),
        *(positions, cos_sin_cache, is_neox, sections, interleaved),
        *(
            kv_cache,
            slot_mapping if slot_mapping.shape[0] <= num_tokens else slot_mapping[:num_tokens],
            *scales,
        ),
    )
    # Host time counts in steps that no CUDA graph replays. A layer's arguments differ only in
    # their token count, so the op is bound once for each cache.
    cache_address, run = getattr(layer, "weft_prologue", (None, None))
    if run is None or cache_address != kv_cache.data_ptr():
        run = attention_prologue.bind(*arguments)
        layer.weft_prologue = kv_cache.data_ptr(), run
    run(*arguments)


def layer_moe_norm(
    x: Tensor,
    logits: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    epsilon: float,
    layer_name: LayerNameType,
) -> list[Tensor]:
    """An MoE layer and the add-norm after it: the norm's output and the new residual."""
    layer: SupportsFusedNorm = get_layer_from_name(resolve_layer_name(layer_name))
    return layer.forward_with_norm(x, logits, residual, gamma, epsilon)


def layer_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    epsilon: float | None,
    gamma: Tensor | None,
    residual: Tensor | None,
    return_norm: bool,
    min_tokens: int,
    max_tokens: int,
) -> list[Tensor]:
    """`norm_linear` from `min_tokens` to `max_tokens`, and otherwise cuBLAS after the norm."""
    if min_tokens <= x.shape[0] <= max_tokens:
        norm_args = epsilon, gamma, residual, return_norm
        return norm_linear(x, weight, bias, activation, *norm_args, True)
    extra_outputs = []
    if epsilon is not None and residual is not None:
        x, _, residual_out = npu_add_rms_norm_bias(x, residual, gamma, None, epsilon)
        extra_outputs.append(residual_out)
    elif epsilon is not None:
        x = rms_norm(x, gamma, epsilon)
    return [run_vllm_projection(x, weight, bias, activation), *extra_outputs, *[x] * return_norm]


def _fake_layer_moe_norm(x: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape), x.new_empty(x.shape)]


@functools.cache
def register_ops() -> None:
    for function, mutates, fake in (
        (layer_prologue, ["query_out"], lambda *_: None),
        (layer_linear, [], lambda *args: norm_linear(*args[:-2])),
        (layer_moe_norm, [], _fake_layer_moe_norm),
    ):
        direct_register_custom_op(
            function.__name__,
            function,
            mutates,
            fake,
            LIBRARY,
            dispatch_key="CompositeExplicitAutograd",
            tags=(torch.Tag.needs_exact_strides,),
        )
