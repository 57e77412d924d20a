"""See csrc/cpu/rotary_embedding.cpp."""

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths

rotate = get_kernel("rotate")

register_fast_paths(rotary_embedding="rotary_embedding_op", mrope="mrope_op", rotated="rotated_op")
