"""Collectives for CPU ranks: shared memory on one host, gloo between hosts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from vllm_weft.compat.vllm_cpu import get_group_timeout
from vllm_weft.log import logger
from vllm_weft.ops.checks import KERNEL_DTYPES, check_shape
from vllm_weft.ops.exchange import Message, get_shard_sizes
from vllm_weft.ops.int8_collectives import select_communicator
from vllm_weft.ops.rms_norm import npu_add_rms_norm_bias
from vllm_weft.plugin.cpu import gloo_collectives, shared_memory
from vllm_weft.plugin.cpu.gloo_collectives import PendingCollective
from vllm_weft.plugin.int8_communicator import Int8Communicator

_KERNELS = torch.ops.weft_cpu


class WeftCpuCommunicator(CpuCommunicator):
    """No method changes its input: vLLM declares its collective ops pure.

    The `*_rows` methods split `T` rows so that rank `r` owns `[r * c, (r + 1) * c)`, with
    `c = ceil(T / world_size)`, and pad with zeros past `T`.

    The `start_*` methods are asynchronous. Every rank must start its collectives in the same order,
    and may wait for them in any order. Over shared memory the cores do the copying, so there a
    collective is complete when its `start_*` returns.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        timeout = get_group_timeout(self.device_group)
        self.segment = shared_memory.connect(self.cpu_group, math.ceil(timeout.total_seconds()))
        transport = "shared memory" if self.segment else "torch.distributed"
        logger.info("Collectives of group %s use %s.", self.unique_name, transport)

    def destroy(self) -> None:
        if self.segment:
            self.segment.close()
            self.segment = None

    def start_exchange(
        self, messages: Sequence[Message], compute_result: Callable[[], Any]
    ) -> PendingCollective:
        """See `ops.exchange`. It uses gloo on one host too."""
        return gloo_collectives.start_exchange(self.device_group, messages, compute_result)

    def start_all_reduce(self, x: Tensor) -> PendingCollective:
        """The result is contiguous."""
        if (segment := self.segment) and x.dtype in KERNEL_DTYPES:
            reduced = _KERNELS.all_reduce.default(segment.memory, segment.link, x.contiguous())
            return PendingCollective((), lambda: reduced)
        return gloo_collectives.start_all_reduce(self.device_group, x)

    def start_reduce_scatterv(
        self, x: Tensor, sizes: Sequence[int], num_rows: int | None = None
    ) -> PendingCollective:
        """This rank's `sizes[rank]` rows of the sum, zero-padded to `num_rows`."""
        if sum(sizes) != len(x):
            raise ValueError(f"{sizes=} does not sum to the input's {len(x)} rows")
        num_rows = sizes[self.rank_in_group] if num_rows is None else num_rows
        if (segment := self.segment) and x.dtype in KERNEL_DTYPES:
            shard = _KERNELS.reduce_scatter.default(
                segment.memory, segment.link, x.contiguous(), sizes, num_rows
            )
            return PendingCollective((), lambda: shard)
        return gloo_collectives.start_reduce_scatter(self.device_group, x, sizes, num_rows)

    def start_all_gatherv(self, shard: Tensor, sizes: Sequence[int]) -> PendingCollective:
        """The first `sizes[r]` rows of each rank's shard."""
        if len(shard) < sizes[self.rank_in_group]:
            raise ValueError(f"shard has {len(shard)} rows, fewer than this rank's in {sizes=}")
        if segment := self.segment:
            gathered = _KERNELS.all_gather.default(
                segment.memory, segment.link, shard.contiguous(), sizes
            )
            return PendingCollective((), lambda: gathered)
        return gloo_collectives.start_all_gather(self.device_group, shard, sizes)

    def start_reduce_scatter_rows(self, x: Tensor) -> PendingCollective:
        sizes = get_shard_sizes(len(x), self.world_size)
        return self.start_reduce_scatterv(x, sizes, sizes[0])

    def start_all_gather_rows(self, shard: Tensor, num_tokens: int) -> PendingCollective:
        return self.start_all_gatherv(shard, get_shard_sizes(num_tokens, self.world_size))

    def all_reduce(self, input_: Tensor) -> Tensor:
        reduced = self.start_all_reduce(input_).wait()
        # vLLM's fake for this op promises the input's strides.
        return reduced if input_.is_contiguous() else torch.empty_like(input_).copy_(reduced)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        dim %= input_.dim()
        stacked = self.start_all_gatherv(input_[None], [1] * self.world_size).wait()
        return stacked.movedim(0, dim).flatten(dim, dim + 1).contiguous()

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        gathered = self.all_gather(input_, dim)
        return gathered if self.rank_in_group == dst else None

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(input_, Tensor):
            return self.all_gatherv([input_], dim, sizes)[0]
        pending = [
            self.start_all_gatherv(x.movedim(dim, 0), sizes or [x.shape[dim]] * self.world_size)
            for x in input_
        ]
        return [collective.wait().movedim(0, dim).contiguous() for collective in pending]

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self.reduce_scatterv(input_, dim)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        x = input_.movedim(dim, 0)
        sizes = sizes or [len(x) // self.world_size] * self.world_size
        return self.start_reduce_scatterv(x, sizes).wait().movedim(0, dim).contiguous()

    def reduce_scatter_rows(self, x: Tensor) -> Tensor:
        return self.start_reduce_scatter_rows(x).wait()

    def all_gather_rows(self, shard: Tensor, num_tokens: int) -> Tensor:
        return self.start_all_gather_rows(shard, num_tokens).wait()

    def reduce_scatter_norm_gather(
        self, x: Tensor, residual: Tensor, gamma: Tensor | None, epsilon: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Sum `x` over ranks, scale it, add this rank's rows of the residual and normalize.

        Returns every normalized row, and this rank's rows of the new residual.
        """
        num_tokens, hidden_size = x.shape
        check_shape("the residual", residual, (-(-num_tokens // self.world_size), hidden_size))
        segment, dtype = self.segment, x.dtype
        fits_slot = (
            segment and 0 < hidden_size * dtype.itemsize <= segment.slot_bytes and num_tokens
        )
        if segment and fits_slot and dtype in KERNEL_DTYPES and residual.dtype == dtype:
            return _KERNELS.reduce_scatter_norm_gather.default(
                segment.memory,
                segment.link,
                x.contiguous(),
                residual.contiguous(),
                gamma,
                epsilon,
                scale,
            )
        communicator = select_communicator(self, x, num_tokens)
        shard = communicator.reduce_scatter_rows(x)
        if scale != 1:
            shard *= scale
        y, _, residual_out = npu_add_rms_norm_bias(shard, residual, gamma, None, epsilon)
        return communicator.all_gather_rows(y, num_tokens), residual_out


class WeftCpuInt8Communicator(Int8Communicator, WeftCpuCommunicator):
    """In use only with VLLM_WEFT_INT8_MIN_TOKENS."""
