"""Asynchronous collectives between hosts, built on gloo's point-to-point messages.

Each rank sends to all its peers at once, so a collective is one network hop, uses both directions
of a link, and sends no byte twice. gloo's socket thread moves the data while the caller computes.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_weft.compat.vllm_cpu import get_group_timeout
from vllm_weft.ops.exchange import Message

_MAX_TAG = 2**31 - 1


class Transfer(NamedTuple):
    work: dist.Work
    timeout: timedelta
    # The subject of an error message.
    description: str


@dataclass
class PendingCollective:
    """A collective in flight. Its input must not be written until `wait` returns."""

    transfers: Sequence[Transfer]
    compute_result: Callable[[], Any]

    def wait(self) -> Any:
        """Return the result; call it once. Each transfer has the process group's timeout."""
        for work, timeout, description in self.transfers:
            try:
                work.wait(timeout)
            except RuntimeError as error:
                raise _create_error(description, error) from None
        return self.compute_result()


def _create_error(description: str, cause: RuntimeError) -> RuntimeError:
    return RuntimeError(f"{description} failed: a rank died, stalled or is unreachable. {cause}")


def _start_transfers(
    group: dist.ProcessGroup, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Transfer]:
    """Send `inputs[r]` to each other rank r, and receive `outputs[r]` from it."""
    rank, world_size, timeout = group.rank(), group.size(), get_group_timeout(group)
    transfers = []
    for start, tensors, verb, direction in (
        (group.recv, outputs, "receive from", -1),
        (group.send, inputs, "send to", 1),
    ):
        for offset in range(1, world_size):
            peer = (rank + direction * offset) % world_size
            if not (num_bytes := tensors[peer].nbytes):
                continue
            description = f"The {verb} rank {peer} of {num_bytes} bytes"
            # gloo matches the messages of one tag in order, and does not compare their sizes.
            # With the size as the tag, a mismatch is a timeout instead of a partial result.
            try:
                work = start([tensors[peer]], peer, num_bytes % _MAX_TAG)
            except RuntimeError as error:
                raise _create_error(description, error) from None
            transfers.append(Transfer(work, timeout, description))
    return transfers


def start_exchange(
    group: dist.ProcessGroup, messages: Sequence[Message], compute_result: Callable[[], Any]
) -> PendingCollective:
    transfers = [transfer for message in messages for transfer in _start_transfers(group, *message)]
    return PendingCollective(transfers, compute_result)


def _sum_into(out: Tensor, terms: Sequence[Tensor]) -> Tensor:
    """Add in the order of ranks, and round once, as the shared-memory collectives do."""
    total = terms[0]
    if len(terms) > 2 and total.is_floating_point():
        total = total.to(torch.promote_types(total.dtype, torch.float32))
    return torch.add(functools.reduce(torch.add, terms[1:-1], total), terms[-1], out=out)


def start_reduce_scatter(
    group: dist.ProcessGroup, x: Tensor, sizes: Sequence[int], num_rows: int
) -> PendingCollective:
    """This rank's `sizes[rank]` rows of the sum of `x`, zero-padded to `num_rows`."""
    rank, parts = group.rank(), x.contiguous().split(list(sizes))
    shard = x.new_empty((num_rows, *x.shape[1:]))
    out = shard[: sizes[rank]]
    shard[sizes[rank] :] = 0
    terms = [parts[rank] if r == rank else torch.empty_like(out) for r in range(len(sizes))]

    def compute_result() -> Tensor:
        _sum_into(out, terms)
        return shard

    return PendingCollective(_start_transfers(group, parts, terms), compute_result)


def start_all_gather(
    group: dist.ProcessGroup, shard: Tensor, sizes: Sequence[int]
) -> PendingCollective:
    """The first `sizes[r]` rows of the shard of each rank r."""
    gathered = shard.new_empty((sum(sizes), *shard.shape[1:]))
    parts = gathered.split(list(sizes))
    local_part = parts[group.rank()].copy_(shard[: sizes[group.rank()]])
    transfers = _start_transfers(group, [local_part] * len(sizes), parts)
    return PendingCollective(transfers, lambda: gathered)


def start_all_reduce(group: dist.ProcessGroup, x: Tensor) -> PendingCollective:
    """The sum of `x`, contiguous."""
    if group.size() > 2:
        # It takes a second hop to send no byte twice, and gloo's worker thread can start that.
        reduced = x.clone(memory_format=torch.contiguous_format)
        work = dist.all_reduce(reduced, group=group, async_op=True)
        transfer = Transfer(work, get_group_timeout(group), f"The all-reduce of {x.nbytes} bytes")
        return PendingCollective([transfer], lambda: reduced)
    x = x.contiguous()
    received = torch.empty_like(x)
    terms = [x, received] if group.rank() == 0 else [received, x]
    transfers = _start_transfers(group, [x, x], terms)
    return PendingCollective(transfers, lambda: _sum_into(received, terms))
