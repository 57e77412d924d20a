"""Collectives that send hidden states as int8. They change results, so they are opt-in.

A rank decodes its own share from int8 too, so that all ranks get identical values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops.exchange import Message, Work, get_shard_sizes, start_exchange, supports_exchange
from vllm_weft.ops.int8_groups import (
    allocate_quantized,
    quantize_int8,
    requantize_int8_sum,
    sum_int8,
)

_token_counts, _hidden_size = range(0), 0


def configure(token_counts: range, hidden_size: int) -> None:
    """From now on, collectives of `token_counts` tokens send int8."""
    global _token_counts, _hidden_size
    _token_counts, _hidden_size = token_counts, hidden_size


def is_supported(communicator: Any) -> bool:
    """Over shared memory, quantizing would cost more than the copy that it saves."""
    return supports_exchange(communicator) and not getattr(communicator, "segment", None)


def is_enabled(communicator: Any, num_tokens: int) -> bool:
    return num_tokens in _token_counts and is_supported(communicator)


def select_communicator(communicator: Any, x: Tensor, num_tokens: int | None = None) -> Any:
    """The int8 collectives if they apply to `x`, and else `communicator`.

    `num_tokens` is the unsharded token count, for a collective that splits or joins rows.
    """
    if not _token_counts or x.dim() < 2 or x.shape[-1] != _hidden_size:
        return communicator
    if not x.is_floating_point() or x.itemsize == 1 or (num_tokens is not None and x.dim() > 2):
        return communicator
    num_tokens = x.numel() // _hidden_size if num_tokens is None else num_tokens
    return Int8Collectives(communicator) if is_enabled(communicator, num_tokens) else communicator


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    result: Tensor = sum_int8(values[:, None], scales[:, None], dtype)
    return result


class Int8Collectives:
    """The methods of `WeftCpuCommunicator` that carry hidden states, for any platform."""

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self._rank, self._world_size = communicator.rank_in_group, communicator.world_size

    def _start_sum(
        self, parts: Sequence[Sequence[Tensor]], reduce: Callable[[Tensor, Tensor], Any]
    ) -> Work:
        """Send each rank its part of the values and of the scales, and `reduce` those received."""
        own_values = parts[0][self._rank]
        terms = allocate_quantized(own_values, self._world_size, *own_values.shape)
        for inputs, outputs in zip(parts, terms, strict=True):
            outputs[self._rank] = inputs[self._rank]
        messages = [Message(x, outputs.unbind()) for x, outputs in zip(parts, terms, strict=True)]
        return start_exchange(
            self._communicator, messages, lambda: reduce(*(x.transpose(0, 1) for x in terms))
        )

    def _start_gather(self, shard: Sequence[Tensor], sizes: list[int], dtype: torch.dtype) -> Work:
        """`shard` is this rank's values and scales."""
        gathered = allocate_quantized(shard[0], sum(sizes), shard[0].shape[1])
        messages = []
        for x, outputs in zip(shard, (tensor.split(sizes) for tensor in gathered), strict=True):
            outputs[self._rank].copy_(x)
            messages.append(Message([x] * self._world_size, outputs))
        return start_exchange(self._communicator, messages, lambda: dequantize(*gathered, dtype))

    def start_all_reduce(self, x: Tensor) -> Work:
        """With over two ranks it takes two hops, and `wait` makes the second."""
        quantized = quantize_int8(x.reshape(-1, x.shape[-1]))
        if self._world_size == 2:
            parts = [(tensor, tensor) for tensor in quantized]
            return self._start_sum(parts, lambda *terms: sum_int8(*terms, x.dtype).view(x.shape))
        sizes = get_shard_sizes(len(quantized[0]), self._world_size)

        def gather_sum(*terms: Tensor) -> Any:
            work = self._start_gather(requantize_int8_sum(*terms), sizes, x.dtype)
            return work.wait().view(x.shape)

        return self._start_sum([tensor.split(sizes) for tensor in quantized], gather_sum)

    def start_reduce_scatter_rows(self, x: Tensor) -> Work:
        sizes = get_shard_sizes(len(x), self._world_size)

        def sum_and_pad(*terms: Tensor) -> Any:
            shard, num_missing = sum_int8(*terms, x.dtype), sizes[0] - sizes[self._rank]
            return torch.nn.functional.pad(shard, (0, 0, 0, num_missing)) if num_missing else shard

        return self._start_sum([tensor.split(sizes) for tensor in quantize_int8(x)], sum_and_pad)

    def start_all_gather_rows(self, shard: Tensor, num_tokens: int) -> Work:
        sizes = get_shard_sizes(num_tokens, self._world_size)
        return self._start_gather(quantize_int8(shard[: sizes[self._rank]]), sizes, shard.dtype)

    def all_reduce(self, x: Tensor) -> Any:
        return self.start_all_reduce(x).wait()

    def reduce_scatter_rows(self, x: Tensor) -> Any:
        return self.start_reduce_scatter_rows(x).wait()

    def all_gather_rows(self, shard: Tensor, num_tokens: int) -> Any:
        return self.start_all_gather_rows(shard, num_tokens).wait()
