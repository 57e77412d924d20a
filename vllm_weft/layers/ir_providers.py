"""Registers the kernels with vLLM's IR ops as the provider `weft`."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available

from vllm_weft.compat.inductor import FakeTensor
from vllm_weft.ops.registry import get_backend_choices
from vllm_weft.ops.rms_norm import add_rms_norm_, npu_add_rms_norm_bias, rms_norm
from vllm_weft.ops.rotary_embedding import rotary_embedding, rotated
from vllm_weft.selection.compiler import (
    IS_CAPTURED_SIZE,
    get_uncompiled_reason,
    is_compiling_captured_range,
)
from vllm_weft.selection.defaults import get_architecture_reason, get_batch_invariance_reason

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.kernel import IrOpPriorityConfig

PROVIDER = "weft"
# vLLM's IR ops, and the op that decides whether each has a kernel.
PROVIDED_OPS = {
    "rms_norm": rms_norm,
    "fused_add_rms_norm": add_rms_norm_,
    "rotary_embedding": rotary_embedding,
    "rotary_embedding_query_only": rotary_embedding,
}
# From this many elements, a kernel runs for longer than its launch overhead.
_MIN_UNCAPTURED_ELEMENTS = 32 << 20


@functools.cache
def _has_explicit_backend(op: str) -> bool:
    choices = get_backend_choices()
    return choices.get(op, choices.get("", "auto")) != "auto"


def _is_captured_step() -> bool:
    """True in the warm-up before a capture too, so that no kernel compiles during one."""
    return is_forward_context_available() and bool(
        get_forward_context().additional_kwargs.get(IS_CAPTURED_SIZE)
    )


def _is_profitable(op: str, x: Tensor, is_fusable_by_inductor: bool = False) -> bool:
    """On a GPU, a Triton launch has more host overhead than vLLM's kernels or Inductor's."""
    if x.is_cuda and torch.compiler.is_dynamo_compiling():  # Outside vLLM's own compiler.
        return False
    if not x.is_cuda or _has_explicit_backend(op):
        return True
    if not isinstance(x, FakeTensor):
        return _is_captured_step() or x.numel() >= _MIN_UNCAPTURED_ELEMENTS
    return is_compiling_captured_range.get() and not is_fusable_by_inductor


def _supports_rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return variance_size is None and _is_profitable(rms_norm.name, x, is_fusable_by_inductor=True)


def _apply_rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    y: Tensor = rms_norm(x, weight, epsilon)
    return y


def _supports_add_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    # A weight of another dtype is computed in the graph, as Gemma's is.
    is_computed = weight is not None and weight.dtype != x.dtype
    is_compatible = (
        variance_size is None and x.shape == x_residual.shape and x.dtype == x_residual.dtype
    )
    return is_compatible and _is_profitable(add_rms_norm_.name, x, is_computed)


def _apply_add_norm_in_place(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    if x is x_residual:
        return _apply_add_norm(x, x_residual, weight, epsilon)
    add_rms_norm_(x, x_residual, weight, epsilon)
    return x, x_residual


def _apply_add_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    y, _, residual_out = npu_add_rms_norm_bias(x, x_residual, weight, None, epsilon)
    return y, residual_out


def _supports_rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> bool:
    is_plain = positions.dim() == 1 and cos_sin_cache.dim() == 2
    is_token_major = all(x.dim() == 2 or x.shape[2:] == (head_size,) for x in (query, key))
    # Contiguous heads were computed just before; a projection's are slices of its output.
    return (
        is_plain
        and is_token_major
        and _is_profitable(rotary_embedding.name, query, query.is_contiguous())
    )


def _apply_rotary_in_place(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    rotary_embedding(positions[: query.shape[0]], query, key, head_size, cos_sin_cache, is_neox)
    return query, key


def _apply_rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    query, key = rotated(positions[: query.shape[0]], query, key, head_size, cos_sin_cache, is_neox)
    return query, key


def _supports_query_rotary(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> bool:
    return _supports_rotary(positions, query, query, head_size, cos_sin_cache, is_neox)


def _apply_query_rotary_in_place(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Tensor:
    rotary_embedding(positions[: query.shape[0]], query, None, head_size, cos_sin_cache, is_neox)
    return query


def _apply_query_rotary(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Tensor:
    (query,) = rotated(positions[: query.shape[0]], query, None, head_size, cos_sin_cache, is_neox)
    return query


def register_providers() -> None:
    from vllm import ir

    implementations: dict[str, tuple[Any, Any, Any]] = {
        "rms_norm": (_supports_rms_norm, _apply_rms_norm, None),
        "fused_add_rms_norm": (_supports_add_norm, _apply_add_norm_in_place, _apply_add_norm),
        "rotary_embedding": (_supports_rotary, _apply_rotary_in_place, _apply_rotary),
        "rotary_embedding_query_only": (
            _supports_query_rotary,
            _apply_query_rotary_in_place,
            _apply_query_rotary,
        ),
    }
    for name, (supports, function, functional) in implementations.items():
        op = getattr(ir.ops, name)
        if PROVIDER not in op.impls:
            op.register_impl(
                PROVIDER,
                supports_args=supports,
                inplace=bool(functional),
                functional_impl=functional,
            )(function)


def prioritize_provider(
    priority: "IrOpPriorityConfig", config: "VllmConfig"
) -> "IrOpPriorityConfig":
    """Put `weft` first for each op that has a kernel. The user's providers stay before it."""
    device = config.device_config.device_type
    # Inductor fuses a norm with the quantization after it, and vLLM's passes look for that pair.
    fuses_quantization = (
        device == "cuda" and config.quant_config and not get_uncompiled_reason(config)
    )
    if get_batch_invariance_reason() or fuses_quantization:
        return priority
    provided = {name for name, op in PROVIDED_OPS.items() if op.backend(device) != "reference"}
    if device == "cuda" and get_architecture_reason():
        provided = {name for name in provided if _has_explicit_backend(PROVIDED_OPS[name].name)}
    if (
        device == "cuda"
        and not get_uncompiled_reason(config)
        and not _has_explicit_backend(rms_norm.name)
    ):
        # It would never be selected, and any provider here makes vLLM enable more passes.
        provided.discard("rms_norm")
    return replace(priority, **{name: [PROVIDER, *getattr(priority, name)] for name in provided})
