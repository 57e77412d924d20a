"""See csrc/cpu/batched_linear.cpp."""

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths

batched_linear = get_kernel("batched_linear")

register_fast_paths(batched_linear="batched_linear")
