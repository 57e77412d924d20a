"""Tensor-parallel collectives that run while the rank computes.

Both ops are pure to the compiler. The result of a collective stays outside the graph until the
wait returns it, and the wait takes the input again, so that its buffer is not reused in between.
An op does not read the tensors in `after`: they only order it behind the ops that produce them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops.collectives import define_op, get_tp_group
from vllm_weft.ops.exchange import StreamWork, Work, fork_side_stream, get_nccl
from vllm_weft.ops.int8_collectives import select_communicator

# The values of `kind`. For the last two, tp_size divides the unsharded row count.
ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER = "all_reduce", "reduce_scatter", "all_gather"


# The collectives in flight and their inputs, by the address of their handle.
_pending: dict[int, tuple[Work, Tensor]] = {}


def _create_result(x: Tensor, kind: str, tp_size: int) -> Tensor:
    if kind == ALL_REDUCE:
        return x.new_empty(x.shape)
    num_rows = x.shape[0] // tp_size if kind == REDUCE_SCATTER else x.shape[0] * tp_size
    return x.new_empty((num_rows, *x.shape[1:]))


def _create_handle(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(1, dtype=torch.uint8)


def _start_on_side_stream(nccl: Any, x: Tensor, kind: str) -> Work:
    """Both buffers belong to the current stream, which holds them until it has waited."""
    result, stream = _create_result(x, kind, nccl.world_size), fork_side_stream(x.device)
    if kind == ALL_REDUCE:
        nccl.all_reduce(x, result, stream=stream)
    elif kind == REDUCE_SCATTER:
        nccl.reduce_scatter(result, x, stream=stream)
    else:
        nccl.all_gather(
            result.view(-1).view(torch.uint8), x.view(-1).view(torch.uint8), stream=stream
        )
    return StreamWork(lambda: result, stream.record_event())


def _start_work(x: Tensor, kind: str) -> Work:
    group = get_tp_group()
    tp_size = group.world_size
    num_tokens = {ALL_REDUCE: None, REDUCE_SCATTER: len(x), ALL_GATHER: len(x) * tp_size}[kind]
    communicator = select_communicator(group.device_communicator, x, num_tokens)
    if (nccl := get_nccl(communicator)) is not None:
        return _start_on_side_stream(nccl, x, kind)
    weft = torch.ops.weft
    name, blocking_function, arguments = {
        ALL_REDUCE: ("start_all_reduce", communicator.all_reduce, ()),
        REDUCE_SCATTER: (
            "start_reduce_scatter_rows",
            functools.partial(weft.reduce_scatter_rows, tp_size=tp_size),
            (),
        ),
        ALL_GATHER: ("start_all_gather_rows", weft.all_gather_rows, (num_tokens,)),
    }[kind]
    if start := getattr(communicator, name, None):
        work: Work = start(x, *arguments)
        return work
    result = blocking_function(x, *arguments)
    return StreamWork(lambda: result)


@define_op(fake=_create_handle)
def start_collective(x: Tensor, kind: str, after: Sequence[Tensor]) -> Tensor:
    """Start a collective on `x`. Returns the handle for `wait_collective`."""
    handle, x = _create_handle(x), x.contiguous()
    _pending[handle.data_ptr()] = _start_work(x, kind), x
    return handle


@define_op(fake=lambda handle, x, kind, size, _: (_create_result(x, kind, size), _create_handle(x)))
def wait_collective(
    handle: Tensor, x: Tensor, kind: str, tp_size: int, after: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The collective's result, and a one-byte tensor for the `after` of the next op."""
    work, _ = _pending.pop(handle.data_ptr())
    return work.wait(), _create_handle(x)
