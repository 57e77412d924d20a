"""torch's private accessors for FX nodes and their fake values."""

from typing import Any

from torch import Tensor, fx
from torch._library.fake_class_registry import FakeScriptObject
from torch._prims_common import is_contiguous_or_false
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "get_storage_id",
    "is_contiguous_or_false",
    "is_data_access",
    "is_erased",
    "tree_leaves",
    "tree_map",
    "unwrap_script_object",
]


def get_storage_id(tensor: Tensor) -> int:
    """Identifies the storage of a real or fake tensor. A fake one has no data pointer."""
    return tensor.untyped_storage()._cdata


def is_erased(node: fx.Node) -> bool:
    return node._erased


def is_data_access(node: Any) -> bool:
    """Whether `node` is Dynamo's call for `tensor.data`."""
    return getattr(getattr(node, "target", None), "__name__", "") == "_get_data_attr"


def unwrap_script_object(value: Any) -> Any:
    """The real object behind a fake opaque object; any other value unchanged."""
    return value.real_obj if isinstance(value, FakeScriptObject) else value
