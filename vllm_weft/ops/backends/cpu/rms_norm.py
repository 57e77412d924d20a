"""See csrc/cpu/rms_norm.cpp."""

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths

rms_norm = get_kernel("rms_norm")

register_fast_paths(
    rms_norm="rms_norm_op",
    npu_add_rms_norm_bias="npu_add_rms_norm_bias_op",
    add_rms_norm_="add_rms_norm_op",
)
