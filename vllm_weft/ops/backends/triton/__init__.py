"""Triton kernels, for NVIDIA GPUs and for Triton's interpreter."""

import triton


def unavailable(device_type: str) -> str | None:
    if device_type == "cuda" or triton.knobs.runtime.interpret:
        return None
    return f"Triton kernels need a GPU, or TRITON_INTERPRET=1 for {device_type} tensors"
