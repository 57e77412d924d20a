"""Matches norms, projections and activations in ATen graphs."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from vllm_weft.compilation.fusion.expressions import match_function_input
from vllm_weft.compilation.graphs import bind_arguments, get_fake_value, insert_call
from vllm_weft.ops.norm_linear import ACTIVATIONS

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.alias.default)


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in targets


def _is_leading_dim_reshape(node: Any) -> bool:
    return (
        is_call(node, *RESHAPES)
        and get_fake_value(node).shape[-1:] == get_fake_value(node.args[0]).shape[-1:]
    )


def skip_reshapes(node: Any) -> Any:
    """The input of the reshapes that produce `node` and preserve its last dimension."""
    while _is_leading_dim_reshape(node):
        node = node.args[0]
    return node


def get_users(node: fx.Node) -> list[fx.Node]:
    """The users of the data of `node`, looking through reshapes of its leading dimensions."""
    users = []
    for user in node.users:
        if _is_leading_dim_reshape(user):
            users += get_users(user)
        elif not is_call(user, aten.sym_size.int):
            users.append(user)
    return users


def get_output(node: fx.Node, index: int) -> fx.Node | None:
    """The `getitem` node for output `index` of a multi-output node, if it exists."""
    return next(
        (u for u in node.users if u.target is operator.getitem and u.args[1] == index), None
    )


def flatten_to_2d(node: fx.Node | None) -> fx.Node | None:
    if node is None or get_fake_value(node).dim() == 2:
        return node
    return insert_call(node.graph, aten.reshape.default, node, [-1, get_fake_value(node).shape[-1]])


def replace_uses(old: fx.Node | None, new: fx.Node) -> None:
    """Replace all uses of `old` with the 2-D node `new`, reshaped if necessary."""
    if old is None:
        return
    if get_fake_value(old).dim() != 2:
        shape = [size if isinstance(size, int) else -1 for size in get_fake_value(old).shape]
        new = insert_call(old.graph, aten.reshape.default, new, shape)
    old.replace_all_uses_with(new)


@dataclass
class Norm:
    """An RMSNorm of `x`, or of `x + residual`, in any form that vLLM emits."""

    # The replacement is inserted before this node: after all operands and before all users.
    insertion_point: fx.Node
    x: fx.Node
    residual: fx.Node | None
    gamma: fx.Node | None
    epsilon: float
    normed: fx.Node
    residual_out: fx.Node | None


def match_norm(node: Any) -> Norm | None:
    """Match the norm whose normalized output is `node`. Its weight must be a graph input."""
    ir = torch.ops.vllm_ir
    normed = norm = skip_reshapes(node)
    if is_call(normed, operator.getitem) and normed.args[1] == 0:
        norm = normed.args[0]
    if not is_call(norm, ir.rms_norm.default if norm is normed else ir.fused_add_rms_norm.default):
        return None
    named = bind_arguments(norm.target, norm.args, norm.kwargs)
    x, gamma = named["x"], skip_reshapes(named["weight"])
    if named["variance_size"] is not None or (gamma is not None and gamma.op != "placeholder"):
        return None
    if sum(not isinstance(size, int) for size in get_fake_value(x).shape) > 1:
        return None
    if norm is not normed:
        residual = named["x_residual"]
        match = Norm(norm, x, residual, gamma, named["epsilon"], normed, get_output(norm, 1))
        return match if _has_same_shape_and_dtype(x, residual) else None
    if (
        is_call(x, aten.add.Tensor)
        and len(x.args) == 2
        and not x.kwargs
        and _has_same_shape_and_dtype(*x.args)
    ):
        return Norm(x, x.args[0], x.args[1], gamma, named["epsilon"], normed, x)
    return Norm(norm, x, None, gamma, named["epsilon"], normed, None)


def _has_same_shape_and_dtype(left: Any, right: Any) -> bool:
    metadata = [
        (str(getattr(x, "shape", None)), getattr(x, "dtype", None))
        for x in get_fake_value((left, right))
    ]
    return metadata[0] == metadata[1]


def _is_half(node: Any, projection: fx.Node, is_second: bool) -> bool:
    if not is_call(node, aten.slice.Tensor) or skip_reshapes(node.args[0]) is not projection:
        return False
    named = bind_arguments(node.target, node.args, node.kwargs)
    out_features, num_dims = get_fake_value(projection).shape[-1], get_fake_value(node).dim()
    bounds = slice(named["start"], named["end"], named["step"])
    if (
        named["dim"] % num_dims != num_dims - 1
        or isinstance(bounds.start, fx.Node)
        or isinstance(bounds.stop, fx.Node)
    ):
        return False
    expected = is_second * out_features // 2, out_features // (2 - is_second), 1
    return out_features % 2 == 0 and bounds.indices(out_features) == expected


def match_gated_activation(projection: fx.Node) -> tuple[str, fx.Node] | None:
    """Match `activation(gate) * up` as the only user of `projection`. Returns name and output."""
    halves = get_users(projection)
    up = next((half for half in halves if _is_half(half, projection, is_second=True)), None)
    if len(halves) != 2 or up is None or len(up.users) != 1:
        return None
    (product,) = up.users
    if (
        not is_call(product, aten.mul.Tensor)
        or get_fake_value(product).dtype != get_fake_value(projection).dtype
    ):
        return None
    activated = product.args[product.args[0] is up]
    for name, activation in ACTIVATIONS.items():
        gate = match_function_input(activation, activated)
        if _is_half(gate, projection, is_second=False) and is_used_only_by(gate, [product]):
            return name, product
    return None


def is_used_only_by(node: fx.Node, consumers: list[fx.Node]) -> bool:
    """Whether every data path from `node` passes through one of `consumers`."""
    if node in consumers or is_call(node, aten.sym_size.int):
        return True
    return node < max(consumers) and all(is_used_only_by(user, consumers) for user in node.users)
