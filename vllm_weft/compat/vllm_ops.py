"""Names in `torch.ops._C`, the namespace of vLLM's native kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

PER_TOKEN_FP8_QUANT = "_C::dynamic_per_token_scaled_fp8_quant"
PER_GROUP_FP8_QUANT = "_C::per_token_group_fp8_quant"
FUSED_QK_NORM_HEAD_SIZES = 64, 128, 256
_GATED_ACTIVATIONS = {
    "silu": "silu_and_mul",
    "gelu": "gelu_and_mul",
    "gelu_tanh": "gelu_tanh_and_mul",
}


def run_gated_activation(x: Tensor, activation: str) -> Tensor:
    """The first half of each row of `x`, a CUDA tensor, gates the second."""
    out = x.new_empty((len(x), x.shape[1] // 2))
    getattr(torch.ops._C, _GATED_ACTIVATIONS[activation])(out, x)
    return out


def run_fused_qk_norm_rope(*args: Any) -> None:
    from vllm import _custom_ops

    _custom_ops.fused_qk_norm_rope(*args)


def run_rms_norm_per_token_quant(*args: Any) -> Any:
    from vllm import _custom_ops

    return _custom_ops.rms_norm_dynamic_per_token_quant(*args)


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
