"""torch's private `auto_functionalized` wrappers, and the encoding of their arguments."""

from typing import Any

from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized,
    auto_functionalized_v2,
    get_mutable_args,
    read_view_information_from_args,
)
from torch._ops import OpOverload

__all__ = [
    "auto_functionalized",
    "auto_functionalized_v2",
    "get_mutable_names",
    "is_out_variant_call",
    "pop_view_arguments",
]


def get_mutable_names(op: OpOverload) -> list[str]:
    """The arguments that `op` mutates, in the order in which a wrapper returns their copies."""
    return get_mutable_args(op)[0]


def is_out_variant_call(op: OpOverload, kwargs: dict[str, Any]) -> bool:
    """Whether the wrapper's `kwargs` hold the metadata of `out=` tensors instead of buffers."""
    return f"_{get_mutable_names(op)[0]}_dtype" in kwargs


def pop_view_arguments(op: OpOverload, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Remove the v2 wrapper's own `kwargs`. Returns the bases, and each mutated argument's view.

    A view has a `base_index`, and `size`, `stride` and `storage_offset` if it is strided, or
    `dim`, `start` and `end` if it is a slice.
    """
    bases = list(kwargs.pop("_all_bases"))
    return bases, read_view_information_from_args(*get_mutable_args(op), kwargs, bases)
