"""See csrc/cpu/int8_groups.cpp."""

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths

convert_int8_groups = get_kernel("convert_int8_groups")

register_fast_paths(
    quantize_int8="quantize_int8_op",
    sum_int8="sum_int8_op",
    requantize_int8_sum="requantize_int8_sum_op",
)
