"""Matches the rotary embedding, and the norm before it, that produce a query or a key."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from vllm_weft.compat.fx_values import is_data_access
from vllm_weft.compilation.fusion.dynamo import (
    get_argument,
    get_call_name,
    is_op,
    match_getitem,
    skip_reshapes,
)
from vllm_weft.compilation.graphs import get_fake_value


@dataclass(frozen=True)
class RotaryInputs:
    """vLLM's positions and `cos_sin_cache`; or, without positions, transformers' cos and sin."""

    positions: fx.Node | None
    tables: tuple[fx.Node, ...]
    is_neox: bool = True
    sections: Sequence[int] = ()
    interleaved: bool = False


@dataclass
class RotaryMatch:
    """The prologue's inputs for a query or a key, and the nodes that it replaces."""

    source: fx.Node
    rotary_inputs: RotaryInputs
    fused_nodes: list[fx.Node] = field(default_factory=list)
    gamma: fx.Node | None = None
    # The offset that the norm adds to gamma, and its epsilon.
    norm: tuple[float, float] | None = None


def match_rotary(node: Any, head_size: int) -> RotaryMatch | None:
    node = skip_reshapes(node)
    return _match_rotary_op(node, head_size) or _match_decomposed_rotary(node, head_size)


def _match_rotary_op(node: Any, head_size: int) -> RotaryMatch | None:
    if is_op(node, "vllm_ir::rotary_embedding_query_only"):
        positions, query, op_head_size, cache, is_neox = node.args
        op, source, options = node, query, []
    else:
        index = 0 if match_getitem(node, 0) else 1
        op = match_getitem(node, index)
        if op is None or not is_op(op, "vllm_ir::rotary_embedding", "weft::rotated") or op.kwargs:
            return None
        positions, _, _, op_head_size, cache, is_neox, *options = op.args
        source = op.args[1 + index]
    sections, interleaved = (
        (tuple(options[0]), options[1]) if options and options[0] else ((), False)
    )
    if (
        op_head_size != head_size
        or get_fake_value(cache).dim() != 2
        or get_fake_value(positions).dim() != 1 + bool(sections)
    ):
        return None
    return RotaryMatch(
        source, RotaryInputs(positions, (cache,), is_neox, sections, interleaved), [op, node]
    )


def _match_operands(node: Any, name: str) -> tuple[Any, ...]:
    return node.args if get_call_name(node) == name and not node.kwargs else ()


def _match_concatenation(node: Any) -> tuple[Any, ...]:
    """The tensors that `node` concatenates along the last dimension."""
    return (
        tuple(node.args[0])
        if get_call_name(node) == "cat" and get_argument(node, 1, "dim") == -1
        else ()
    )


def _match_transpose(node: Any) -> Any:
    """The input of `node`, if `node` transposes dimensions 1 and 2 of a 4-D tensor."""
    operands = _match_operands(node, "transpose")
    return operands[0] if set(operands[1:]) == {1, 2} and get_fake_value(node).dim() == 4 else None


def _is_last_dim_slice(node: Any, source: fx.Node, bounds: slice) -> bool:
    is_getitem = getattr(node, "target", None) is operator.getitem
    return is_getitem and node.args == (source, (..., bounds))


def _match_decomposed_rotary(node: fx.Node, head_size: int) -> RotaryMatch | None:
    """Match `x * cos + rotate_half(x) * sin` on `[1, num_heads, num_tokens, head_size]`."""
    rotated = _match_transpose(node)
    terms = _match_operands(rotated, "add")
    factors = [factor for term in terms for factor in _match_operands(term, "mul")]
    if len(factors) != 4 or len(halves := _match_concatenation(factors[2])) != 2:
        return None
    x, cos, rotate_half, sin = factors
    (second_half,) = _match_operands(halves[0], "neg") or (None,)
    if not (
        _is_last_dim_slice(second_half, x, slice(head_size // 2, None))
        and _is_last_dim_slice(halves[1], x, slice(head_size // 2))
    ):
        return None
    source, tables = _match_transpose(x), (skip_reshapes(cos), skip_reshapes(sin))
    if (
        source is None
        or get_fake_value(x).shape[0] != 1
        or get_fake_value(rotated).dtype != get_fake_value(x).dtype
    ):
        return None
    expected_shape = str((1, 1, get_fake_value(x).shape[2], head_size))
    if not all(str(tuple(get_fake_value(n).shape)) == expected_shape for n in (cos, sin)):
        return None
    if not all(get_fake_value(n).shape[-1] == head_size and _has_equal_halves(n) for n in tables):
        return None
    fused_nodes = [x, second_half, *halves, rotate_half, *terms, rotated, node]
    return RotaryMatch(source, RotaryInputs(None, tables), fused_nodes)


def _has_equal_halves(node: Any) -> bool:
    """Whether both halves of the last dimension are equal, as in transformers' cos and sin."""
    while get_call_name(node) in ("to", "float", "cos", "sin", "mul"):
        if get_call_name(node) == "mul" and isinstance(node.args[1], fx.Node):
            return False
        node = node.args[0]
    halves = _match_concatenation(node)
    return len(halves) == 2 and halves[0] is halves[1]


def absorb_norm(rotary: RotaryMatch, head_size: int) -> RotaryMatch:
    """Extend `rotary` over a preceding per-head RMSNorm, if there is one."""
    norm = skip_reshapes(rotary.source)
    if not is_op(norm, "vllm_ir::rms_norm") or get_argument(norm, 3, "variance_size") is not None:
        return rotary
    x, gamma, epsilon = (
        get_argument(norm, *parameter) for parameter in enumerate(("x", "weight", "epsilon"))
    )
    if (
        gamma is None
        or get_fake_value(x).shape[-1] != head_size
        or tuple(get_fake_value(gamma).shape) != (head_size,)
    ):
        return rotary
    offset = 0.0
    match _match_operands(gamma, "add"):
        case (upcast, float(addend)) if _match_operands(upcast, "float"):
            gamma, offset = upcast.args[0], addend
    if is_data_access(gamma):
        gamma = gamma.args[0]
    return RotaryMatch(
        x, rotary.rotary_inputs, [*rotary.fused_nodes, norm], gamma, (offset, epsilon)
    )


def skip_layout_ops(node: fx.Node) -> fx.Node:
    """The input of the reshapes and the pair of inverse transposes that produce `node`."""
    node = skip_reshapes(node)
    return _match_transpose(_match_transpose(node)) or node
