"""Registers the kernels with vLLM's IR ops as the provider `weft`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vllm_weft.compat.inductor import FakeTensor
from vllm_weft.ops.rms_norm import add_rms_norm_, npu_add_rms_norm_bias, rms_norm
from vllm_weft.ops.rotary_embedding import rotary_embedding, rotated
from vllm_weft.report.records import Tokens
from vllm_weft.selection.compiler import compiling_range
from vllm_weft.selection.feature import Kind
from vllm_weft.selection.features import list_features
from vllm_weft.selection.features.probing import PROVIDER
from vllm_weft.selection.features.providers import describe_norm, describe_rotary
from vllm_weft.selection.plan import KernelPlan

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.kernel import IrOpPriorityConfig

_NORM, _ADD_NORM, _ROTARY = "rms_norm", "fused_add_rms_norm", "rotary_embedding"
# For each enabled feature, its range for each shape; None if it takes every call.
_ranges: dict[str, dict[str, Tokens] | None] = {}


def bind_kernels(plan: KernelPlan | None) -> None:
    """Without a `plan`, and before the first call, vLLM's own providers run."""
    _ranges.clear()
    for name in (feature.name for feature in list_features(Kind.PROVIDER)):
        if plan and plan.is_enabled(name):
            _ranges[name] = plan.get_enabled_shapes(name)


def _is_selected(name: str, shape: str, x: Tensor, is_fusable_by_inductor: bool = False) -> bool:
    if x.is_cuda and torch.compiler.is_dynamo_compiling():  # Outside vLLM's own compiler.
        return False
    if (ranges := _ranges.get(name, {})) is None:
        return True
    if (tokens := ranges.get(shape)) is None:
        return False
    if not isinstance(x, FakeTensor):
        return tokens.covers(Tokens(x.shape[0], x.shape[0]))
    compile_range = compiling_range.get()
    is_fused = x.is_cuda and is_fusable_by_inductor
    return compile_range is not None and tokens.covers(compile_range) and not is_fused


def _supports_rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return variance_size is None and _is_selected(_NORM, describe_norm(x.shape[-1]), x, True)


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
    return is_compatible and _is_selected(_ADD_NORM, describe_norm(x.shape[-1]), x, is_computed)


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
        and _is_selected(_ROTARY, describe_rotary(head_size), query, query.is_contiguous())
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
    """Put `weft` first for each op that is a candidate. The user's providers stay before it."""
    names = [
        feature.name
        for feature in list_features(Kind.PROVIDER)
        if isinstance(feature.select(config, feature.is_forced()), Tokens)
    ]
    names += ["rotary_embedding_query_only"] * (_ROTARY in names)
    return replace(priority, **{name: [PROVIDER, *getattr(priority, name)] for name in names})
