"""See csrc/cpu/paged_attention.cpp."""

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths

paged_attention = get_kernel("paged_attention")
write_kv_cache = get_kernel("write_kv_cache")

register_fast_paths(paged_attention="paged_attention", write_kv_cache="write_kv_cache")
