"""A Triton driver with no GPU: launches compile their kernel with the real ptxas, and stop."""

import os
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget


class Gpu(NamedTuple):
    num_sms: int
    # The most that one block may use.
    shared_memory_bytes: int


# By compute capability: A100, RTX 4090, H100, B200 and RTX 5090.
GPUS = {
    80: Gpu(108, 166912),
    89: Gpu(128, 101376),
    90: Gpu(132, 232448),
    100: Gpu(148, 232448),
    120: Gpu(170, 101376),
}


def create_environment():
    """For a child process that installs the driver. A simulator would replace ptxas."""
    replaced = ("TRITON_PTXAS", "TRITON_CACHE_DIR", "LD_PRELOAD", "LD_LIBRARY_PATH", "VGPU_")
    return {name: value for name, value in os.environ.items() if not name.startswith(replaced)}


def install_mock_driver(capability, on_launch):
    """Make every launch compile its kernel and pass it to `on_launch`."""
    driver, gpu = mock.Mock(), GPUS[capability]
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)
    torch._C._cuda_getDevice = lambda: -1
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    torch.cuda.get_device_capability = lambda *_: divmod(capability, 10)
    torch.cuda.get_device_properties = lambda: mock.Mock(
        multi_processor_count=gpu.num_sms, shared_memory_per_block_optin=gpu.shared_memory_bytes
    )
    triton.compiler.CompiledKernel.run = property(lambda self: lambda *_: on_launch(self))
