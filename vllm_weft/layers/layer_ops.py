"""Ops that look up their layer by name at run time. Passes insert them; warm starts need them."""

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
from vllm_weft.ops.registry import LIBRARY
from vllm_weft.ops.rms_norm_fp8 import FP8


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


def _fake_layer_moe_norm(x: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape), x.new_empty(x.shape)]


@functools.cache
def register_ops() -> None:
    for function, mutates, fake in (
        (layer_prologue, ["query_out"], lambda *_: None),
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
