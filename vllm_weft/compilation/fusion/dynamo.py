"""Reads and builds Dynamo graphs, in which one op can be a function, a method or an operator."""

import operator
from typing import Any

import torch
from torch import fx

from vllm_weft.compat import fx_ops
from vllm_weft.compilation.graphs import get_fake_mode, get_fake_value

_RESHAPE_NAMES = ("view", "reshape", "flatten", "unflatten", "contiguous", "squeeze", "unsqueeze")
_METADATA_NAMES = ("size", "dim", "sym_size", "stride")
_IN_PLACE_NAMES = ("setitem", "iadd", "isub", "imul", "itruediv")


def get_call_name(node: Any) -> str:
    """`mul` for `a * b`, `a.mul(b)` and `torch.mul(a, b)`; empty if `node` is not a call."""
    if not isinstance(node, fx.Node) or not node.op.startswith("call"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_op(node: Any, *names: str) -> bool:
    """Whether `node` calls any overload of one of these ops, such as `vllm::all_reduce`."""
    return fx_ops.get_op_name(getattr(node, "target", None)) in names


def get_argument(node: fx.Node, index: int, name: str) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name)


def is_reshape(node: Any) -> bool:
    """Whether `node` preserves the elements of its input and their order."""
    return (
        get_call_name(node) in _RESHAPE_NAMES
        and get_fake_value(node).dtype == get_fake_value(node.args[0]).dtype
    )


def skip_reshapes(node: Any) -> Any:
    while is_reshape(node):
        node = node.args[0]
    return node


def get_users(node: fx.Node) -> list[fx.Node]:
    """The users of the data of `node`, looking through reshapes."""
    users = []
    for user in node.users:
        if is_reshape(user) and user.args[0] is node:
            users += get_users(user)
        elif get_call_name(user) not in _METADATA_NAMES:
            users.append(user)
    return users


def may_mutate(node: fx.Node) -> bool:
    """Whether `node` may mutate a tensor."""
    if isinstance(node.target, fx_ops.OpOverloadPacket):
        schemas = fx_ops.get_overload_schemas(node.target)
        return any(schema.is_mutable for schema in schemas if schema.overload_name != "out")
    if isinstance(node.target, fx_ops.OpOverload):
        return fx_ops.get_schema(node.target).is_mutable
    is_opaque = isinstance(node.target, fx_ops.HigherOrderOperator)
    name = get_call_name(node)
    return is_opaque or name in _IN_PLACE_NAMES or name.endswith("_") or "out" in node.kwargs


def insert_call(
    graph: fx.Graph, target: Any, *args: Any, mode: Any = None, **kwargs: Any
) -> fx.Node:
    """Insert a call with its fake value. A string `target` names a tensor method."""
    fake_args, fake_kwargs = get_fake_value((args, kwargs))
    is_method = isinstance(target, str)
    node = graph.create_node("call_method" if is_method else "call_function", target, args, kwargs)
    with mode or get_fake_mode(fake_args):
        function = getattr(torch.Tensor, target) if is_method else target
        node.meta["example_value"] = function(*fake_args, **fake_kwargs)
    return node


def match_getitem(node: Any, index: int) -> Any:
    """The producer of `node`, if `node` is `producer[index]`."""
    is_getitem = (
        isinstance(node, fx.Node) and node.target is operator.getitem and node.args[1] == index
    )
    return node.args[0] if is_getitem else None
