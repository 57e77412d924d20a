"""Names in `torch.ops._C`, the namespace of vLLM's native kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

PER_TOKEN_FP8_QUANT = "_C::dynamic_per_token_scaled_fp8_quant"
PER_GROUP_FP8_QUANT = "_C::per_token_group_fp8_quant"


def has_native_kernels() -> bool:
    return hasattr(torch.ops._C, "rotary_embedding")


@functools.cache
def _get_library() -> torch.library.Library:
    """Cached, since a library's ops are removed when it is garbage-collected."""
    return torch.library.Library("_C", "FRAGMENT")


def define_cpu_op(function: Callable[..., Any], mutates_args: Sequence[str]) -> None:
    """Supply an op of vLLM's CPU build, under the function's name."""
    name, library = function.__name__, _get_library()
    library.define(torch.library.infer_schema(function, mutates_args=mutates_args, op_name=name))
    library.impl(name, function, "CPU")
