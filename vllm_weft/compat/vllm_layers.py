"""Private names of vLLM's attention and rotary layers, and of its layer-name arguments."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor
from vllm.utils.torch_utils import _resolve_layer_name as resolve_layer_name

__all__ = [
    "get_cos_sin_cache",
    "get_kv_scales",
    "resolve_layer_name",
    "set_forward_method",
    "uses_forward_native",
]


def get_kv_scales(attention: Any) -> tuple[Tensor, Tensor]:
    return attention._k_scale, attention._v_scale


def get_cos_sin_cache(rope: Any, query: Tensor) -> Tensor:
    """The cache in the dtype, and on the device, of `query`."""
    cache: Tensor = rope._match_cos_sin_cache_dtype(query)
    return cache


def uses_forward_native(custom_op: Any) -> bool:
    return bool(custom_op._forward_method == custom_op.forward_native)


def set_forward_method(custom_op: Any, function: Callable[..., Any]) -> None:
    custom_op._forward_method = MethodType(function, custom_op)
