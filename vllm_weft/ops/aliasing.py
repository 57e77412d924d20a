"""Finds mutated arguments that share memory, on which a kernel would race with itself.

The tests are conservative: a layout that they cannot prove disjoint goes to the reference.
csrc/cpu/aliasing.h has the same tests for the C++ fast path.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    itemsize: int


def _get_extent(layout: _Layout, period: int = 0) -> int:
    """The bytes spanned by the dimensions whose stride is not a multiple of `period`, or by all."""
    return layout.itemsize + sum(
        (size - 1) * stride * layout.itemsize
        for size, stride in zip(layout.shape, layout.strides, strict=True)
        if not period or stride * layout.itemsize % period
    )


def _may_overlap(first: _Layout, second: _Layout) -> bool:
    """Whether two views of one storage may share a byte."""
    if 0 in first.shape or 0 in second.shape:
        return False
    distance = second.offset * second.itemsize - first.offset * first.itemsize
    if distance >= _get_extent(first) or -distance >= _get_extent(second):
        return False
    # Views of one QKV buffer interleave, but are disjoint modulo the token or head stride.
    periods = (stride * first.itemsize for stride in first.strides if stride)
    return not any(
        _get_extent(first, period) <= distance % period <= period - _get_extent(second, period)
        for period in periods
    )


def _may_overlap_itself(name: str, layout: _Layout) -> bool:
    if 0 in layout.shape:
        return False
    extent = 1
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and not stride:
            raise ValueError(
                f"{name} is written in place, so it cannot be expanded: its strides are "
                f"{list(layout.strides)}"
            )
        if size > 1 and stride < extent:
            return True
        extent += (size - 1) * stride
    return False


class AliasingCheck:
    """Compares each mutated argument of one op with itself and with its other tensors.

    `tensor_indices` maps the name of each tensor argument to its index. `may_alias` maps a mutated
    argument to the input that it may be identical to.
    """

    def __init__(
        self,
        tensor_indices: Mapping[str, int],
        mutates: Sequence[str],
        may_alias: Mapping[str, str],
    ) -> None:
        self._mutated = [(name, tensor_indices[name]) for name in mutates]
        self._inputs = [item for item in tensor_indices.items() if item[0] not in mutates]
        self._may_alias = may_alias
        self._compare_layouts = functools.lru_cache(maxsize=1024)(self._find_overlap)

    def __call__(self, args: Sequence[Any]) -> str | None:
        """Why only the reference may run, or None. Raises for an expanded output."""
        outputs: dict[Any, list[tuple[str, Tensor]]] = {}
        for name, index in self._mutated:
            if (tensor := args[index]) is not None:
                outputs.setdefault(tensor.untyped_storage(), []).append((name, tensor))
        for name, index in self._inputs:
            if (tensor := args[index]) is not None and (
                views := outputs.get(tensor.untyped_storage())
            ):
                views.append((name, tensor))
        reason = None
        for views in outputs.values():
            if len(views) > 1 or not views[0][1].is_contiguous():
                key = [
                    (name, x.shape, x.stride(), x.storage_offset(), x.itemsize) for name, x in views
                ]
                reason = self._compare_layouts(*key) or reason
        return reason

    def _find_overlap(self, *views: tuple[Any, ...]) -> str | None:
        """`views` are names and layouts within one storage, the mutated ones first."""
        layouts = {name: _Layout(*layout) for name, *layout in views}
        mutated = [name for name, _ in self._mutated if name in layouts]
        reasons = [
            f"elements of {name} may overlap"
            for name in mutated
            if _may_overlap_itself(name, layouts[name])
        ]
        for name in mutated:
            layout = layouts.pop(name)
            for other_name, other in layouts.items():
                is_allowed = self._may_alias.get(name) == other_name and layout == other
                if not is_allowed and _may_overlap(layout, other):
                    reasons.append(f"{name} may overlap {other_name}")
        return reasons[0] if reasons else None
