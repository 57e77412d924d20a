"""When collectives overlap with compute, and in how many token chunks."""

from typing import TYPE_CHECKING

from vllm_weft import settings
from vllm_weft.report.records import Tokens
from vllm_weft.selection.ranges import Selection, apply_settings, is_forced

if TYPE_CHECKING:
    from vllm.config import VllmConfig

NAME = "collective_overlap"
DEFAULT_MIN_TOKENS = 512
SINGLE_RANK_REASON = "there is one tensor-parallel rank"


def get_fixed_collectives_reason(config: "VllmConfig") -> str | None:
    """Why no pass may rewrite the tensor-parallel collectives, or None."""
    from vllm import envs

    if config.parallel_config.tensor_parallel_size == 1:
        return SINGLE_RANK_REASON
    if envs.VLLM_BATCH_INVARIANT:
        return "batch-invariant mode needs one order of summation for every token count"
    if config.parallel_config.use_ubatching:
        return "microbatching overlaps its work with vLLM's own all-reduce"
    return None


def select_overlap(config: "VllmConfig", forced: bool) -> Selection:
    if reason := get_fixed_collectives_reason(config):
        return reason
    if start := settings.OVERLAP_MIN_TOKENS.get() or (2 if forced else None):
        requested_start, _ = settings.RANGES.get().get(NAME, (start, None))
        return _get_profiling_reason(config, max(start, requested_start)) or Tokens(start)
    if reason := _get_default_off_reason(config):
        return f"{reason}; {settings.OVERLAP_MIN_TOKENS.name} turns it on"
    return Tokens(DEFAULT_MIN_TOKENS)


def _get_profiling_reason(config: "VllmConfig", start: int) -> str | None:
    """On a GPU, vLLM sizes activation memory and the MoE workspace on the largest batch alone."""
    max_tokens = config.scheduler_config.max_num_batched_tokens
    chunk_size = max_tokens // get_num_chunks(config)
    if config.device_config.device_type == "cpu" or not chunk_size < start - 1 < max_tokens:
        return None
    return (
        f"vLLM would reserve memory for chunks of {chunk_size} tokens, too little for an unchunked "
        f"step of {start - 1}; raise --max-num-batched-tokens or lower the threshold"
    )


def _get_default_off_reason(config: "VllmConfig") -> str | None:
    parallel = config.parallel_config
    if config.device_config.device_type != "cpu":
        return "it has not been timed on GPUs"
    if parallel.data_parallel_size > 1:
        return "it has not been timed with data parallelism"
    if parallel.local_world_size % parallel.tensor_parallel_size == 0:
        return "on one host the cores that compute also copy the data"
    return None


def is_overlap_active(config: "VllmConfig", compile_range: Tokens) -> bool:
    selection = apply_settings(NAME, lambda: select_overlap(config, is_forced(NAME)))
    return isinstance(selection, Tokens) and selection.covers(compile_range)


def get_num_chunks(config: "VllmConfig") -> int:
    """More chunks leave less of a collective exposed, but each reads the weights again."""
    return 4 if config.device_config.device_type == "cpu" else 2


def get_unchunked_moe_reason(config: "VllmConfig") -> str | None:
    """Why vLLM's MoE op must be called once, on all tokens, or None."""
    parallel = config.parallel_config
    layers = config.compilation_config.static_forward_context.values()
    causes = {
        # Those ranks have other token counts, and so may be in a compile range with no chunks.
        "its dispatch and combine involve other data-parallel ranks": (
            parallel.data_parallel_size > 1 or parallel.use_sequence_parallel_moe
        ),
        "it gathers the tokens of other context-parallel ranks": (
            parallel.prefill_context_parallel_size > 1
        ),
        "EPLB records its load by token index": parallel.enable_eplb,
        "LoRA selects adapters by token index": config.lora_config is not None,
        "routed experts are returned by token index": (
            config.aux_output_config.enable_return_routed_experts
        ),
        "its router keeps the output of the zero experts": any(
            hasattr(type(getattr(layer, "router", None)), "zero_expert_output") for layer in layers
        ),
        "vLLM identifies the layer by counting calls": not _has_layer_names(),
    }
    cause = next((text for text, applies in causes.items() if applies), None)
    return cause and f"an MoE layer is not chunked: {cause}"


def _has_layer_names() -> bool:
    from vllm.utils.torch_utils import LayerNameType

    return LayerNameType is not str
