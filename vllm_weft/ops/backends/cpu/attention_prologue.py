"""See csrc/cpu/attention_prologue.cpp."""

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths

attention_prologue = get_kernel("attention_prologue")

register_fast_paths(attention_prologue="attention_prologue")
