"""Asynchronous point-to-point messages between all ranks of a group, on NCCL or on gloo."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Work(Protocol):
    def wait(self) -> Any:
        """The result. Call it once."""


class Message(NamedTuple):
    """`inputs[r]` goes to rank r, and `outputs[r]` comes from it. All are contiguous.

    This rank's own entries are ignored, and so are empty ones.
    """

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class StreamWork(NamedTuple):
    compute_result: Callable[[], Any]
    # None if the work ran on the current stream.
    event: Any = None
    # They belong to the current stream, which must not reuse them before it has waited.
    buffers: Any = None

    def wait(self) -> Any:
        if self.event is not None:
            torch.cuda.current_stream().wait_event(self.event)
        return self.compute_result()


def get_shard_sizes(num_rows: int, num_shards: int) -> list[int]:
    """Each shard has `ceil(num_rows / num_shards)` rows, until the rows run out."""
    size = -(-num_rows // num_shards)
    return [max(min(size, num_rows - index * size), 0) for index in range(num_shards)]


def get_nccl(communicator: Any) -> Any:
    """The NCCL communicator of one of vLLM's device communicators, or None."""
    nccl = getattr(communicator, "pynccl_comm", None)
    return None if nccl is None or nccl.disabled else nccl


def supports_exchange(communicator: Any) -> bool:
    return hasattr(communicator, "start_exchange") or get_nccl(communicator) is not None


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """High priority, so that NCCL gets SMs as soon as a matmul's blocks release them."""
    return torch.cuda.Stream(device, priority=-1)


def fork_side_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream for collectives, ordered after the current stream's work so far."""
    stream = _get_side_stream(device)
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def start_exchange(
    communicator: Any, messages: Sequence[Message], compute_result: Callable[[], Any]
) -> Work:
    """`wait` returns `compute_result()` once the outputs are written and the inputs are free.

    Every rank must start its exchanges in the same order.
    """
    if (nccl := get_nccl(communicator)) is None:
        work: Work = communicator.start_exchange(messages, compute_result)
        return work
    stream = fork_side_stream(nccl.device)
    nccl.group_start()
    for inputs, outputs in messages:
        for transfer, tensors in ((nccl.send, inputs), (nccl.recv, outputs)):
            for peer, tensor in enumerate(tensors):
                if peer != nccl.rank and tensor.numel():
                    transfer(tensor.view(-1).view(torch.uint8), peer, stream)
    nccl.group_end()
    return StreamWork(compute_result, stream.record_event(), messages)
