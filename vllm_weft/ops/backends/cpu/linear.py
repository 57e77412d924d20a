"""See csrc/cpu/linear.cpp."""

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths

linear = get_kernel("linear")

register_fast_paths(linear="linear_op")
