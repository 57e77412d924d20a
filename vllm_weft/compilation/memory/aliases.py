"""Finds view relations between nodes, and whether two views of one storage overlap.

Aliasing comes from op schemas, because fake values go stale when a pass replaces an operand.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from vllm_weft.compat.fx_ops import OpOverload, get_op_name, get_schema
from vllm_weft.compat.fx_values import is_contiguous_or_false
from vllm_weft.compilation.graphs import get_fake_value, get_storage_ids, get_tensors

# These ops alias according to their schemas, but may copy.
_MAY_COPY = {"reshape", "contiguous", "flatten", "to"}


def get_view_base(node: fx.Node) -> fx.Node | None:
    """The node that `node` is a view of, or None if `node` allocates its own storage."""
    base = node.args[0] if node.args else None
    if (
        not isinstance(base, fx.Node)
        or node.op == "output"
        or not get_tensors(get_fake_value(node))
    ):
        return None
    x = get_fake_value(base)
    if node.target is operator.getitem:
        if isinstance(x, Tensor):
            return None if get_tensors(get_fake_value(node.args[1])) else base
        return base if get_view_base(base) else None
    if get_storage_ids(get_fake_value(node)) & get_storage_ids(x):
        return base
    name, op = _resolve_op(node)
    if name in _MAY_COPY:
        return base if name == "reshape" and is_contiguous_or_false(x) else None
    returns = get_schema(op).returns if op else ()
    return (
        base
        if returns and returns[0].alias_info and get_schema(op).arguments[0].alias_info
        else None
    )


def _resolve_op(node: fx.Node) -> tuple[str, Any]:
    if isinstance(node.target, OpOverload):
        return get_op_name(node.target).partition("::")[2], node.target
    packet = getattr(torch.ops.aten, str(node.target), None) if node.op == "call_method" else None
    return str(node.target), packet and getattr(packet, packet.overloads()[0])


def get_root_base(node: fx.Node) -> fx.Node:
    while base := get_view_base(node):
        node = base
    return node


def has_same_layout(a: Tensor, b: Tensor) -> bool:
    if a.dtype != b.dtype or a.dim() != b.dim():
        return False
    return statically_known_true(a.storage_offset() == b.storage_offset()) and all(
        statically_known_true(size == other)
        and (statically_known_true(size == 1) or statically_known_true(stride == other_stride))
        for size, other, stride, other_stride in zip(
            a.shape, b.shape, a.stride(), b.stride(), strict=True
        )
    )


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return get_storage_ids(a) == get_storage_ids(b) and has_same_layout(a, b)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """False only if `a` and `b` share no byte at any token count."""
    if get_storage_ids(a) != get_storage_ids(b):
        return False
    periods = {
        byte_stride
        for x in (a, b)
        for _, byte_stride in _get_byte_strides(x)
        if isinstance(byte_stride, int) and byte_stride
    }
    for period in (None, *periods):
        (a_start, a_end), (b_start, b_end) = _get_byte_range(a, period), _get_byte_range(b, period)
        fits = period is None or (
            statically_known_true(a_end <= period) and statically_known_true(b_end <= period)
        )
        if fits and (
            statically_known_true(a_end <= b_start) or statically_known_true(b_end <= a_start)
        ):
            return False
    return True


def has_internal_overlap(x: Tensor) -> bool:
    return any(statically_known_true(byte_stride == 0) for _, byte_stride in _get_byte_strides(x))


def _get_byte_strides(x: Tensor) -> list[tuple[Any, Any]]:
    """The size and the stride in bytes of each dimension whose size is not 1."""
    pairs = zip(x.shape, x.stride(), strict=True)
    return [
        (size, stride * x.itemsize)
        for size, stride in pairs
        if not statically_known_true(size == 1)
    ]


def _get_byte_range(x: Tensor, period: int | None) -> tuple[Any, Any]:
    """The byte range that contains `x`; modulo `period`, if that is given."""
    start = x.storage_offset() * x.itemsize
    inner_dims = [
        (size, byte_stride)
        for size, byte_stride in _get_byte_strides(x)
        if not (period and statically_known_true(byte_stride % period == 0))
    ]
    start = start % period if period else start
    extent = sum((size - 1) * byte_stride for size, byte_stride in inner_dims)
    return start, start + extent + x.itemsize
