"""Identifies the ATen calls that process each token independently."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from vllm_weft.compat.fx_ops import OpOverload, get_schema
from vllm_weft.compilation.graphs import bind_arguments, get_tensors

# Ops that operate along the last dimension, with the names of their per-token arguments.
LAST_DIM_OPS = {
    "vllm_ir::rms_norm": ("x",),
    "vllm_ir::fused_add_rms_norm": ("x", "x_residual"),
    "weft::rms_norm": ("x",),
    "weft::npu_add_rms_norm_bias": ("x1", "x2"),
    "aten::native_layer_norm": ("input",),
    "_C_ascend::npu_add_rms_norm_bias": ("x1", "x2"),
    "_C_ascend::npu_gemma_rms_norm": ("x",),
    "npu::npu_add_rms_norm": ("x1", "x2"),
    "npu::npu_rms_norm": ("input",),
    "npu::npu_dynamic_quant": ("input",),
    "vllm::quantize": ("in_tensor",),
}
_REDUCTIONS = {"aten::sum", "aten::mean", "aten::amax", "aten::amin", "aten::max", "aten::var_mean"}
_CASTS = {"aten::_to_copy", "prims::convert_element_type", "aten::clone"}
# Reshapes only if they preserve numel. A narrowing slice may select other columns on each rank.
_RESHAPES = {
    f"aten::{name}"
    for name in (
        "view",
        "reshape",
        "_unsafe_view",
        "unsqueeze",
        "squeeze",
        "select",
        "slice",
        "expand",
        "alias",
        "detach",
    )
}


class OpCall(NamedTuple):
    """One call of an op, on fake values."""

    op: OpOverload
    args: Any
    kwargs: Any
    result: Any

    @property
    def name(self) -> str:
        return get_schema(self.op).name

    @property
    def arguments(self) -> dict[str, Any]:
        return bind_arguments(self.op, self.args, self.kwargs)


def is_statically_equal(a: Any, b: Any) -> bool:
    """Whether two sizes are equal for every token count. It adds no guard."""
    return statically_known_true(a == b)


def get_token_axis(x: Any) -> int | None:
    """The index of T in a shape `[1, ..., 1, T, *static sizes]`, or None for any other value.

    The rewrite is correct along any axis that it shards consistently, so T need not be the token
    count.
    """
    if not isinstance(x, Tensor) or not x.dim():
        return None
    last = max(x.dim() - 2, 0)
    axis = next((dim for dim in range(last) if not is_statically_equal(x.shape[dim], 1)), last)
    return axis if all(isinstance(size, int) for size in x.shape[axis + 1 :]) else None


def get_per_token_shape(x: Tensor) -> torch.Size:
    axis = get_token_axis(x)
    assert axis is not None
    return x.shape[axis + 1 :]


def get_num_tokens(x: Tensor) -> Any:
    return x.shape[-len(get_per_token_shape(x)) - 1]


def is_reshape(call: OpCall) -> bool:
    if call.name not in _RESHAPES:
        return False
    source, result = call.args[0], call.result
    return source.dtype == result.dtype and is_statically_equal(source.numel(), result.numel())


def _is_elementwise(op: OpOverload) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return (torch.Tag.pointwise in op.tags or get_schema(op).name in _CASTS) and not is_random


def is_supported(op: OpOverload) -> bool:
    name = get_schema(op).name
    return _is_elementwise(op) or name in LAST_DIM_OPS or name in _REDUCTIONS | _RESHAPES


def preserves_replication(call: OpCall) -> bool:
    """Whether replicated operands give a replicated result."""
    if call.name in _RESHAPES:
        return is_reshape(call)
    return is_supported(call.op) or call.name in ("aten::full", "aten::scalar_tensor")


def get_per_token_operands(call: OpCall) -> list[Tensor] | None:
    """The operands whose token t alone determines token t of the result; None if tokens may mix.

    Every other operand is the same for all tokens.
    """
    results = get_tensors(call.result)
    if get_schema(call.op).is_mutable or not results or None in map(get_token_axis, results):
        return None
    operands = _get_candidate_operands(call, results[0])
    if not operands or None in map(get_token_axis, operands):
        return None
    num_tokens = get_num_tokens(operands[0])
    return (
        operands
        if all(is_statically_equal(get_num_tokens(x), num_tokens) for x in operands + results)
        else None
    )


def _get_candidate_operands(call: OpCall, result: Tensor) -> list[Tensor] | None:
    if is_reshape(call):
        return [call.args[0]]
    if _is_elementwise(call.op):
        return _get_elementwise_operands(get_tensors((call.args, call.kwargs)), result)
    if call.name not in _REDUCTIONS and call.name not in LAST_DIM_OPS:
        return None
    x, arguments = call.args[0], call.arguments
    if (axis := get_token_axis(x)) is None or axis != get_token_axis(result) or axis == x.dim() - 1:
        return None
    if call.name in _REDUCTIONS:
        dims = arguments.get("dim")
        dims = [dims] if isinstance(dims, int) else dims
        return [x] if dims and all(dim % x.dim() > axis for dim in dims) else None
    if not arguments.keys() >= set(LAST_DIM_OPS[call.name]):
        return None  # This version of the op has other parameter names.
    operands = [arguments[name] for name in LAST_DIM_OPS[call.name]]
    others = [t for t in get_tensors(list(arguments.values())) if not any(t is o for o in operands)]
    if any(t.dim() > 1 for t in others) or len(arguments.get("normalized_shape", [0])) > 1:
        return None
    return operands if all(o.dim() == x.dim() for o in operands) else None


def _get_elementwise_operands(inputs: list[Tensor], result: Tensor) -> list[Tensor] | None:
    num_dims = len(get_per_token_shape(result)) + 1
    per_token = [
        x
        for x in inputs
        if x.dim() >= num_dims and is_statically_equal(x.shape[-num_dims], get_num_tokens(result))
    ]
    others = [x for x in inputs if not any(x is operand for operand in per_token)]
    if any(x.dim() >= num_dims and not is_statically_equal(x.shape[-num_dims], 1) for x in others):
        return None
    if any(get_token_axis(x) != x.dim() - num_dims for x in per_token):
        return None
    # A weight that broadcasts the last dimension may hold other columns on each rank.
    return (
        per_token
        if any(get_per_token_shape(x) == get_per_token_shape(result) for x in per_token)
        else None
    )
