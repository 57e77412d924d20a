"""Reads and builds FX graphs whose nodes have fake values."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from vllm_weft.compat.fx_functionalization import auto_functionalized
from vllm_weft.compat.fx_ops import OpOverload, get_op_name, get_schema
from vllm_weft.compat.fx_values import get_storage_id, tree_leaves
from vllm_weft.ops.collectives import get_shard_size


def get_fake_value(argument: Any) -> Any:
    """`argument` with each node replaced by its fake value, in a Dynamo or ATen graph."""
    return fx.map_arg(argument, lambda node: node.meta.get("val", node.meta.get("example_value")))


def get_arg(node: fx.Node, index: int) -> Any:
    """`node.args[index]`, untyped, for callers that know its type from the node's target."""
    return node.args[index]


def get_wrapped_op_name(node: fx.Node) -> str:
    return get_op_name(node.args[0] if node.target is auto_functionalized else node.target)


def get_tensors(values: Any) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def get_fake_mode(values: Any) -> Any:
    """The fake mode of `values`. The mode in a Dynamo backend's tracing context is another one."""
    modes = (getattr(tensor, "fake_mode", None) for tensor in get_tensors(values))
    return next(filter(None, modes), contextlib.nullcontext())


def get_storage_ids(values: Any) -> set[int]:
    """Two values may alias if their storage IDs intersect."""
    return {get_storage_id(tensor) for tensor in get_tensors(values)}


def bind_arguments(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Map each parameter name in the schema of `op` to its argument or default."""
    return {
        arg.name: args[index] if index < len(args) else kwargs.get(arg.name, arg.default_value)
        for index, arg in enumerate(get_schema(op).arguments)
    }


def get_mutated_arguments(op: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    """The nodes or tensors that the call mutates, according to the schema of `op`."""
    if isinstance(op, OpOverload) and (schema := get_schema(op)).is_mutable:
        named = bind_arguments(op, args, kwargs)
        names = [arg.name for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
        leaves = tree_leaves([named[name] for name in names])
        yield from (leaf for leaf in leaves if leaf is not None)


def insert_call(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Insert a node at the insertion point of an ATen graph, and compute its fake value."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = get_fake_value((args, kwargs))
    with get_fake_mode((fake_args, fake_kwargs)):
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    if target is not operator.getitem:
        # Inductor passes a custom op its inputs with the strides recorded here.
        node.meta["eager_input_vals"] = fake_args, fake_kwargs
    return node


def insert_shard_size(graph: fx.Graph, num_tokens: Any, tp_size: int) -> Any:
    """`ceil(num_tokens / tp_size)`, as a node if `num_tokens` is one."""
    if isinstance(num_tokens, int):
        return get_shard_size(num_tokens, tp_size)
    quotient = insert_call(graph, operator.floordiv, num_tokens, -tp_size)
    return insert_call(graph, operator.neg, quotient)


def replace_uses(node: fx.Node, new: Any) -> None:
    """Like `replace_all_uses_with`, but `new` may be an integer."""
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda arg: new if arg is node else arg
        )


def erase_unused(nodes: list[fx.Node]) -> None:
    """Erase the `nodes` that have no users. `nodes` must be in graph order."""
    for node in reversed(nodes):
        if not node.users:
            node.graph.erase_node(node)
