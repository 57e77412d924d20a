"""Cases for calibration's check, on synthetic inputs with a real call's layouts."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_weft.ops.registry import Op
from vllm_weft.ops.verification import Case

# One row, and several tiles of which the last is partial.
_TOKEN_COUNTS = (1, 67)
_MAX_POSITION = 97
# Triton specializes a kernel on addresses and strides that are multiples of this.
_ALIGNMENT = 16


class Layout(NamedTuple):
    """The properties on which a kernel may specialize. A size of None is `num_tokens`."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]
    # Both modulo the alignment.
    strides: tuple[int, ...]
    offset: int


def get_signature(op: Op, args: Sequence[Any]) -> tuple[Hashable, ...]:
    """The arguments with a layout for each tensor. Equal signatures run the same machine code."""
    return tuple(
        _get_layout(name, arg)
        if isinstance(arg, Tensor)
        else tuple(arg)
        if type(arg) is list
        else arg
        for name, arg in zip(op.argument_names, args, strict=True)
    )


def _get_layout(name: str, x: Tensor) -> Layout:
    shape: list[int | None] = list(x.shape)
    strides = [stride % _ALIGNMENT for stride in x.stride()]
    if name == "positions":
        # The stride between M-RoPE's axes follows the token count, and causes no compile.
        shape[-1], strides[:-1] = None, [0] * (x.dim() - 1)
    elif name == "cos_sin_cache":
        shape[0] = _MAX_POSITION
    elif x.dim() > 1:
        shape[0] = None
    return Layout(x.dtype, tuple(shape), tuple(strides), int(x.storage_offset()) % _ALIGNMENT)


def _make_synthetic_args(
    signature: Sequence[Any], num_tokens: int, device: torch.device
) -> tuple[list[Any], list[Tensor]]:
    """Deterministic arguments, and the full buffers of which their tensors are views."""
    generator = torch.Generator("cpu").manual_seed(0)
    args, buffers = list(signature), []
    for index, layout in enumerate(signature):
        if not isinstance(layout, Layout):
            continue
        shape = [num_tokens if size is None else size for size in layout.shape]
        strides: list[int] = []
        extent = 1
        for size, remainder in zip(reversed(shape), reversed(layout.strides), strict=True):
            strides.insert(0, extent + (remainder - extent) % _ALIGNMENT)
            extent = strides[0] * max(size, 1)
        buffer = torch.empty(layout.offset + extent + _ALIGNMENT, dtype=layout.dtype, device="cpu")
        if buffer.is_floating_point():
            buffer.normal_(generator=generator)
        else:
            buffer.random_(_MAX_POSITION, generator=generator)
        buffers.append(buffer.to(device))
        args[index] = buffers[-1].as_strided(shape, strides, layout.offset)
    return args, buffers


def create_cases(
    op: Op, kernel: Callable[..., Any], signature: Sequence[Any], device: torch.device
) -> Iterator[Case]:
    """Their outputs include the arguments' full buffers. The reference runs on the host."""

    def run(function: Callable[..., Any], target: torch.device, num_tokens: int, *_: int) -> Any:
        args, buffers = _make_synthetic_args(signature, num_tokens, target)
        return function(*args), buffers

    for num_tokens in _TOKEN_COUNTS:
        yield Case(
            functools.partial(run, kernel, device, num_tokens),
            functools.partial(run, op.reference, torch.device("cpu"), num_tokens),
        )
