"""Identifies the nodes of an ATen graph that can run on a chunk of the tokens.

These are the ops that can run on a shard, and more: a chunk stays on its rank, so its operands
may differ between ranks.
"""

import enum
import operator
from typing import Any, NamedTuple

from torch import Tensor, fx

from vllm_weft.compat.fx_ops import OpOverload, get_op_name
from vllm_weft.compilation.graphs import (
    bind_arguments,
    get_fake_value,
    get_tensors,
    get_wrapped_op_name,
)
from vllm_weft.compilation.overlap.quantized_matmuls import QuantizedMatmul
from vllm_weft.compilation.sharding import token_ops
from vllm_weft.compilation.sharding.calls import get_op_calls
from vllm_weft.compilation.sharding.flow import is_tensor_parallel
from vllm_weft.compilation.sharding.token_ops import OpCall
from vllm_weft.ops import async_collectives


class Kind(enum.Enum):
    COLLECTIVE = enum.auto()
    # A matmul by weights or an MoE layer: the work that can hide a collective.
    MATMUL = enum.auto()
    RESHAPE = enum.auto()
    GETITEM = enum.auto()
    OTHER = enum.auto()


class Rule(NamedTuple):
    kind: Kind
    # The operands that are chunked when the node is.
    operands: list[fx.Node]


COLLECTIVES = {
    "vllm::all_reduce": async_collectives.ALL_REDUCE,
    "weft::reduce_scatter_rows": async_collectives.REDUCE_SCATTER,
    "weft::all_gather_rows": async_collectives.ALL_GATHER,
}
# For each op, the name of its per-token argument.
_MATMULS = {
    "aten::mm": "self",
    "aten::addmm": "mat1",
    "weft::linear": "x",
    "weft::quantized_linear": "x",
}
_MOE_OPS = ("vllm::moe_forward", "vllm::moe_forward_shared")
# Ops that work along their argument `dim`.
_DIM_OPS = {f"aten::{name}" for name in ("slice", "select", "split", "split_with_sizes", "cat")}


def is_moe_layer(node: fx.Node) -> bool:
    return get_wrapped_op_name(node) in _MOE_OPS


def is_collective(node: fx.Node) -> bool:
    name = get_op_name(node.target)
    if name == "vllm::all_reduce":
        return any(is_tensor_parallel(call, name) for call in get_op_calls(node) or ())
    return name in COLLECTIVES


def find_rule(node: fx.Node) -> Rule | None:
    """How `node` runs on a chunk, or None if it may mix tokens."""
    inputs = [item for item in node.all_input_nodes if get_tensors(get_fake_value(item))]
    if node.op != "call_function" or not inputs:
        return None
    if node.target is operator.getitem:
        return Rule(Kind.GETITEM, inputs)
    if is_moe_layer(node):
        return Rule(Kind.MATMUL, inputs)
    if isinstance(node.target, QuantizedMatmul):
        return Rule(Kind.MATMUL, inputs[: len(node.target.operands)])
    if is_collective(node):
        return Rule(Kind.COLLECTIVE, inputs)
    if not isinstance(node.target, OpOverload) or not (calls := get_op_calls(node)):
        return None
    (call,) = calls
    if call.name == "weft::maybe_chunk_residual":
        return Rule(Kind.OTHER, inputs)
    if call.name in _MATMULS:
        operands = _get_matmul_operands(node, call)
        return Rule(Kind.MATMUL, operands) if operands else None
    is_reshape = token_ops.is_reshape(call)
    tensors = token_ops.get_per_token_operands(call) or _get_dim_op_operands(call)
    operands = [item for item in inputs if any(get_fake_value(item) is x for x in tensors or ())]
    return Rule(Kind.RESHAPE if is_reshape else Kind.OTHER, operands) if operands else None


def _get_matmul_operands(node: fx.Node, call: OpCall) -> list[fx.Node] | None:
    arguments = bind_arguments(call.op, node.args, node.kwargs)
    operands = [arguments.pop(_MATMULS[call.name])]
    if token_ops.get_token_axis(call.result) != call.result.dim() - 2:
        return None
    # Inductor folds a residual add into addmm.
    if call.name == "aten::addmm" and _has_same_shape(call.args[0], call.result):
        operands.append(arguments.pop("self"))
    elif call.name == "aten::addmm" and call.args[0].dim() > 1:
        return None
    return None if any(value in operands for value in arguments.values()) else operands


def _has_same_shape(a: Tensor, b: Tensor) -> bool:
    return a.dim() == b.dim() and all(map(token_ops.is_statically_equal, a.shape, b.shape))


def _get_dim_op_operands(call: OpCall) -> list[Tensor] | None:
    if call.name not in _DIM_OPS:
        return None
    operands: list[Any] = get_tensors(call.args[0])
    (axis, *other_axes) = {
        token_ops.get_token_axis(x) for x in get_tensors((operands, call.result))
    }
    if axis is None or other_axes:
        return None
    return operands if call.arguments["dim"] % operands[0].dim() > axis else None
