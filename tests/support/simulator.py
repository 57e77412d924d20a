"""What the tests know of PantheonSim, which runs CUDA programs on a CPU."""

import os

# `vgpu run` sets this.
IS_SIMULATED = "VGPU_GPU" in os.environ
# It prints this for a kernel that did not run, and the program may go on.
ERROR_PREFIX = "VirtualGPU error ["


def assert_all_kernels_ran(log: str) -> None:
    errors = [line for line in log.splitlines() if ERROR_PREFIX in line]
    assert not errors, errors[:5]
