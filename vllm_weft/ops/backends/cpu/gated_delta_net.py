"""See csrc/cpu/gated_delta_net.cpp."""

from vllm_weft.ops.backends.cpu import get_kernel, register_fast_paths

causal_conv1d = get_kernel("causal_conv1d")
gated_delta_rule = get_kernel("gated_delta_rule")

register_fast_paths(causal_conv1d="causal_conv1d", gated_delta_rule="gated_delta_rule")
