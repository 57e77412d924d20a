"""Whether an MoE layer can run in token chunks."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def get_token_index_cause(config: "VllmConfig") -> str | None:
    """What depends on a token's row in the experts' input, or None."""
    parallel = config.parallel_config
    causes = {
        "it gathers the tokens of other context-parallel ranks": (
            parallel.prefill_context_parallel_size > 1
        ),
        "EPLB records its load by token index": parallel.enable_eplb,
        "LoRA selects adapters by token index": config.lora_config is not None,
        "routed experts are returned by token index": (
            config.aux_output_config.enable_return_routed_experts
        ),
    }
    return next((text for text, applies in causes.items() if applies), None)


def get_unchunked_moe_reason(config: "VllmConfig") -> str | None:
    """Why vLLM's MoE op must be called once, on all tokens, or None."""
    parallel = config.parallel_config
    layers = config.compilation_config.static_forward_context.values()
    causes = {
        # Those ranks have other token counts, and so may be in a compile range with no chunks.
        "it involves other data-parallel ranks, which is left to expert_overlap": (
            parallel.data_parallel_size > 1 or parallel.use_sequence_parallel_moe
        ),
        "its router keeps the output of the zero experts": any(
            hasattr(type(getattr(layer, "router", None)), "zero_expert_output") for layer in layers
        ),
        "vLLM identifies the layer by counting calls": not _has_layer_names(),
    }
    cause = next((text for text, applies in causes.items() if applies), None)
    cause = cause or get_token_index_cause(config)
    return cause and f"an MoE layer is not chunked: {cause}"


def _has_layer_names() -> bool:
    from vllm.utils.torch_utils import LayerNameType

    return LayerNameType is not str
