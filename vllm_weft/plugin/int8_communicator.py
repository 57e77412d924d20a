"""Sends the hidden states in vLLM's own all-reduce and all-gather as int8."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from vllm_weft.ops.int8_collectives import select_communicator


class Int8Communicator(DeviceCommunicatorBase):
    """Comes first among the bases of a platform's communicator."""

    def all_reduce(self, input_: Tensor) -> Any:
        if (communicator := select_communicator(self, input_)) is self:
            return super().all_reduce(input_)
        reduced = communicator.all_reduce(input_)
        # vLLM's fake for this op promises the input's strides.
        return reduced if input_.is_contiguous() else torch.empty_like(input_).copy_(reduced)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Any:
        if dim == 0:
            num_tokens = len(input_) * self.world_size
            if (communicator := select_communicator(self, input_, num_tokens)) is not self:
                return communicator.all_gather_rows(input_, num_tokens)
        return super().all_gather(input_, dim)
