"""See csrc/cpu/sampling.cpp."""

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths

gumbel_argmax = get_kernel("gumbel_argmax")
keep_likeliest = get_kernel("keep_likeliest")

register_fast_paths(gumbel_argmax="gumbel_argmax_op", keep_likeliest="keep_likeliest")
