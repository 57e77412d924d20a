"""Each kernel's default token range, or the reason that it is disabled.

`forced` overrides the reasons that concern speed, and none that concerns correctness.
"""

from typing import TYPE_CHECKING

from vllm_weft.ops import OPS
from vllm_weft.ops.checks import NO_FP8_REASON
from vllm_weft.ops.decode_attention import MAX_TOKENS
from vllm_weft.report.records import Tokens
from vllm_weft.selection.compiler import get_max_captured_tokens, get_uncompiled_reason
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The end of the small-batch range. Kernels share it, since each compile range costs a compile.
MAX_DECODE_TOKENS = 8


def get_architecture_reason() -> str | None:
    """Why the GPU kernels are disabled by default on this device, or None on Hopper."""
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        return "it is for NVIDIA GPUs"
    if not current_platform.is_device_capability_family(90):
        return "it was measured to win only on Hopper GPUs"
    return None


def _get_fp8_reason() -> str | None:
    from vllm.platforms import current_platform

    lacks_fp8 = current_platform.is_cuda() and not current_platform.has_device_capability(89)
    return NO_FP8_REASON if lacks_fp8 else None


def get_batch_invariance_reason() -> str | None:
    from vllm import envs

    return "batch-invariant mode needs vLLM's own kernels" if envs.VLLM_BATCH_INVARIANT else None


def _get_reference_reason(op_name: str, device_type: str) -> str | None:
    is_reference = OPS[op_name].backend(device_type) == "reference"
    return f"{op_name} runs on its reference" if is_reference else None


def _get_disabled_reason(
    config: "VllmConfig", forced: bool, op_name: str, needs_cuda_graphs: bool = False
) -> str | None:
    """The conditions that the kernels tuned on Hopper share."""
    if reason := get_batch_invariance_reason():
        return reason
    if not forced and (reason := get_architecture_reason()):
        return reason
    if config.lora_config:
        return "LoRA needs vLLM's own kernels"
    if forced:
        return None
    if reason := _get_reference_reason(op_name, "cuda"):
        return reason
    max_batch_size = min(MAX_DECODE_TOKENS, config.scheduler_config.max_num_seqs)
    if needs_cuda_graphs and get_max_captured_tokens(config) < max_batch_size:
        return "it is faster only where small batches replay from CUDA graphs"
    return None


def select_cpu_graph(config: "VllmConfig", forced: bool) -> Selection:
    if config.device_config.device_type != "cpu":
        return "it is for CPUs"
    if reason := _get_reference_reason("paged_attention", "cpu"):
        return reason
    if config.parallel_config.world_size_across_dp > 1:
        return "it does not record the collectives of several ranks"
    model = config.model_config
    if model is None or model.runner_type != "generate" or model.is_encoder_decoder:
        return "it is for decoder-only models that generate text"
    # An uncompiled model's Python code may depend on the values in its tensors.
    reason = _get_unreplayable_layer_reason(config) or get_uncompiled_reason(config)
    return reason or Tokens(1, MAX_DECODE_TOKENS)


def _get_unreplayable_layer_reason(config: "VllmConfig") -> str | None:
    """A graph is verified by running one step twice, and replays without its layers' Python code.

    A layer that has a cache declares both to be safe with `cpu_graph` in the `kernel_selections`
    of its attention implementation.
    """
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    if config.model_config.is_hybrid or config.model_config.is_attention_free:
        return "verifying a graph would advance the recurrent state twice"
    for layer in config.compilation_config.static_forward_context.values():
        selections = getattr(getattr(layer, "impl", None), "kernel_selections", ())
        if isinstance(layer, AttentionLayerBase) and "cpu_graph" not in selections:
            return f"{type(layer).__name__} does not declare that its steps can be replayed"
        if getattr(getattr(layer, "router", None), "custom_routing_function", None):
            return "the model's own routing function may depend on the values in its tensors"
    return None


def select_moe_decode(config: "VllmConfig", forced: bool) -> Selection:
    return _get_disabled_reason(config, forced, "experts") or Tokens(1, MAX_DECODE_TOKENS)


def select_moe_prefill(config: "VllmConfig", forced: bool) -> Selection:
    return _get_disabled_reason(config, forced, "experts") or Tokens(MAX_DECODE_TOKENS + 1)


def select_decode_attention(config: "VllmConfig", forced: bool) -> Selection:
    if reason := _get_disabled_reason(config, forced, "decode_attention", needs_cuda_graphs=True):
        return reason
    if not forced and not config.compilation_config.cudagraph_mode.has_full_cudagraphs():
        return "it is faster only where attention replays from CUDA graphs"
    return Tokens(1, min(MAX_DECODE_TOKENS, MAX_TOKENS))


def select_attention_prologue(config: "VllmConfig", forced: bool) -> Selection:
    if reason := get_batch_invariance_reason():
        return reason
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        return "context parallelism is not supported"
    if config.cache_config.cache_dtype.startswith("fp8") and (reason := _get_fp8_reason()):
        return reason
    if forced:
        return Tokens()
    device_type = config.device_config.device_type
    if device_type == "cuda" and (reason := get_architecture_reason()):
        return reason
    return _get_reference_reason("attention_prologue", device_type) or Tokens()


def select_few_token_linear(config: "VllmConfig", forced: bool) -> Selection:
    # --enforce-eager also turns CUDA graphs off, and is the cause to name.
    is_compiled = not get_uncompiled_reason(config)
    reason = _get_disabled_reason(config, forced, "norm_linear", needs_cuda_graphs=is_compiled)
    return reason or Tokens(1, MAX_DECODE_TOKENS)


def select_expert_sum_norm(config: "VllmConfig", forced: bool) -> Selection:
    if not (config.model_config and config.model_config.is_moe):
        return "the model is not a mixture of experts"
    return select_moe_prefill(config, forced)


def select_norm_fp8(config: "VllmConfig", forced: bool) -> Selection:
    if not (config.quant_config or forced):
        return "the model is not quantized"
    return _get_fp8_reason() or _get_disabled_reason(config, forced, "add_rms_norm_fp8") or Tokens()
