"""See csrc/cpu/route.cpp."""

from typing import Any

from torch import Tensor

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths

_route = get_kernel("route")


def route(*args: Any) -> None:
    is_padding: Tensor | None = args[-1]
    _route(*args[:-1], None if is_padding is None else is_padding.bool())


register_fast_paths(route="route_op")
