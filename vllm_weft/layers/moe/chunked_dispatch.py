"""Dispatch, experts and combine of one MoE layer, pipelined in token chunks.

A rank computes its own tokens in two halves: one while the first chunk arrives, and one while the
last chunk's results return. So with enough compute no message is exposed:

    compute   shared expert, own 0 | chunk 0    | chunk 1   | own 1     | sum
    link      dispatch 0           | dispatch 1 | combine 0 | combine 1 |
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_weft.ops.exchange import Message, Work, get_shard_sizes, start_exchange
from vllm_weft.ops.int8_collectives import dequantize
from vllm_weft.ops.int8_groups import quantize_int8


class Chunk(NamedTuple):
    """For each rank: the rows that it gets from this one, their count, and the count it sends."""

    rows: Sequence[slice | Tensor]
    send_counts: Sequence[int]
    receive_counts: Sequence[int]


def _split_chunks(
    send_counts: Sequence[int],
    receive_counts: Sequence[int],
    num_chunks: int,
    indices: Tensor | None = None,
) -> list[Chunk]:
    """Rank r gets the first `send_counts[r]` rows, or that many of `indices[r]`."""
    sent, received = (
        list(zip(*(get_shard_sizes(count, num_chunks) for count in counts), strict=True))
        for counts in (send_counts, receive_counts)
    )
    chunks, starts = [], [0] * len(send_counts)
    for sizes, receive_sizes in zip(sent, received, strict=True):
        parts = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        rows = parts if indices is None else [indices[r, part] for r, part in enumerate(parts)]
        chunks.append(Chunk(rows, sizes, receive_sizes))
        starts = [part.stop for part in parts]
    return chunks


@dataclass(frozen=True)
class ChunkedDispatch:
    """One step. All ranks have the same `num_chunks` and `is_int8`, and plan it the same way."""

    communicator: Any
    num_chunks: int
    is_int8: bool

    def plan_broadcast(self, sizes: Sequence[int]) -> list[Chunk]:
        """Every token goes to every rank. `sizes` are the ranks' token counts."""
        rank = self.communicator.rank_in_group
        send_counts = [0 if peer == rank else sizes[rank] for peer in range(len(sizes))]
        receive_counts = [0 if peer == rank else size for peer, size in enumerate(sizes)]
        return _split_chunks(send_counts, receive_counts, self.num_chunks)

    def plan_by_owner(self, topk_ids: Tensor, is_owner: Tensor) -> list[Chunk]:
        """A token goes to the ranks that own its experts. The host waits for the row counts.

        `is_owner` is `[num_ranks, num_experts + 1]`. The last column is False, for the id -1.
        """
        is_sent = is_owner[:, topk_ids.long()].any(2)
        is_sent[self.communicator.rank_in_group] = False
        indices = is_sent.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
        counts = torch.zeros(2, len(is_owner), dtype=torch.int64, device=topk_ids.device)
        counts[0] = is_sent.sum(1)
        message = Message(counts[0].split(1), counts[1].split(1))
        send_counts, receive_counts = start_exchange(
            self.communicator, [message], counts.tolist
        ).wait()
        return _split_chunks(send_counts, receive_counts, self.num_chunks, indices)

    def run(
        self,
        chunks: Sequence[Chunk],
        inputs: tuple[Tensor, Tensor, Tensor],
        run_experts: Callable[..., Tensor],
        run_shared_experts: Callable[[], None],
    ) -> Tensor:
        """The sum over the ranks of `run_experts(*inputs)`, for this rank's tokens.

        `inputs` are the hidden states, `topk_weights` and `topk_ids` of at least one token.
        """
        x, *routing = (tensor.contiguous() for tensor in inputs)
        payload = [*self._encode(x), *routing]
        dispatches = deque(self._start_dispatch(chunk, payload) for chunk in chunks)
        del payload
        run_shared_experts()
        middle = (len(x) + 1) // 2
        own_outputs = [run_experts(*(tensor[:middle] for tensor in inputs))]
        combines: deque[Work] = deque()
        for chunk in chunks:
            *encoded, topk_weights, topk_ids = dispatches.popleft().wait()
            output = own_outputs[0][:0]
            if len(topk_ids):
                output = run_experts(self._decode(encoded, x.dtype), topk_weights, topk_ids)
            combines.append(self._start_combine(chunk, output.contiguous()))
        if middle < len(x):
            own_outputs.append(run_experts(*(tensor[middle:] for tensor in inputs)))
        dtype, total = own_outputs[0].dtype, torch.cat(own_outputs).float()
        del own_outputs
        for chunk in chunks:
            self._add_results(total, chunk, self._decode(combines.popleft().wait(), torch.float32))
        return total.to(dtype)

    def _encode(self, x: Tensor) -> Sequence[Tensor]:
        return quantize_int8(x) if self.is_int8 else (x,)

    def _decode(self, encoded: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """`dtype` applies to int8 alone."""
        return dequantize(encoded[0], encoded[1], dtype) if self.is_int8 else encoded[0]

    def _start(self, parts: Sequence[Sequence[Tensor]], receive_counts: Sequence[int]) -> Work:
        """Send `parts[i][r]` to rank r. The result has, for each i, the rows of all ranks."""
        outputs = [x.new_empty((sum(receive_counts), *x.shape[1:])) for x, *_ in parts]
        messages = [
            Message(inputs, output.split(list(receive_counts)))
            for inputs, output in zip(parts, outputs, strict=True)
        ]
        return start_exchange(self.communicator, messages, lambda: outputs)

    def _start_dispatch(self, chunk: Chunk, payload: Sequence[Tensor]) -> Work:
        parts = [[tensor[rows] for rows in chunk.rows] for tensor in payload]
        return self._start(parts, chunk.receive_counts)

    def _start_combine(self, chunk: Chunk, output: Tensor) -> Work:
        parts = [tensor.split(list(chunk.receive_counts)) for tensor in self._encode(output)]
        return self._start(parts, chunk.send_counts)

    def _add_results(self, total: Tensor, chunk: Chunk, results: Tensor) -> None:
        """In the order of ranks. No rank has a row twice, so the sum is deterministic."""
        for rows, result in zip(chunk.rows, results.split(list(chunk.send_counts)), strict=True):
            if not len(result):
                continue
            if isinstance(rows, slice):
                total[rows].add_(result)
            else:
                total.index_add_(0, rows, result.float())
