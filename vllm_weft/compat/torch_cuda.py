"""The current CUDA device and stream, without the Python objects that `torch.cuda` builds.

A CPU build of PyTorch has neither binding, so they are looked up at each call.
"""

import torch


def get_current_device() -> int:
    return torch._C._cuda_getDevice()


def get_current_raw_stream(device: int) -> int:
    """The `cudaStream_t` handle."""
    return torch._C._cuda_getCurrentRawStream(device)
