"""Rejects by name, at start-up, the features that the CPU platform does not support."""

from typing import Any, NoReturn

from vllm.config import VllmConfig, get_current_vllm_config

# By the text config's `model_type`. Other models with such layers call kernels of their own.
_MLA_MODEL_TYPES = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")
_GATED_DELTA_NET_MODEL_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")

# vLLM's code for these launches GPU kernels on every platform.
_GPU_ONLY_ARCHITECTURES = (
    "BeamForCausalLM",
    "FlintForCausalLM",
    "Inkling",
    "MiniMaxM3Sparse",
    "MuseSpark",
)
# By `model_type`. On a CPU, tiny models of these differ from transformers, for an unknown reason.
_DIFFERING_TEXT_MODELS = ("gemma3n_text",)
_DIFFERING_VISION_TOWERS = ("minicpmv4_6", "minicpmv4_7")

QUANTIZATION_METHODS = ("fp8", "compressed-tensors", "gpt_oss_mxfp4")
QUANTIZATION_NEXT_STEP = "Serve an unquantized or FP8 checkpoint, without --quantization."


def raise_unsupported(
    feature: str, next_step: str = "Choose another model, or serve this one on a GPU."
) -> NoReturn:
    raise ValueError(f"vllm-weft's CPU platform does not support {feature}. {next_step}")


def check_config(config: VllmConfig) -> None:
    """vLLM itself rejects the rarer features that its CPU runner lacks."""
    if (cache_dtype := config.cache_config.cache_dtype) != "auto":
        raise_unsupported(f"--kv-cache-dtype {cache_dtype}", "Remove that flag.")
    if config.speculative_config is not None:
        raise_unsupported("speculative decoding", "Remove --speculative-config.")
    if config.kv_transfer_config is not None:
        raise_unsupported(
            "KV transfer and offloading", "Remove --kv-transfer-config and --kv-offloading-size."
        )
    if (model := config.model_config) is None:
        return
    if model.quantization and model.quantization not in QUANTIZATION_METHODS:
        raise_unsupported(f"quantized weights ({model.quantization})", QUANTIZATION_NEXT_STEP)
    if model.quantization and (
        model.quantization_config is not None or not model.model_arch_config.quantization_config
    ):
        raise_unsupported(
            f"online quantized weights ({model.quantization})", QUANTIZATION_NEXT_STEP
        )
    if model.architecture.startswith(_GPU_ONLY_ARCHITECTURES):
        raise_unsupported(f"GPU-only model code ({model.architecture})")
    if model.hf_text_config.model_type in _DIFFERING_TEXT_MODELS:
        raise_unsupported(f"a decoder that differs from transformers' ({model.architecture})")
    if (
        model.hf_config.model_type in _DIFFERING_VISION_TOWERS
        and not model.multimodal_config.language_model_only
    ):
        raise_unsupported(
            f"a vision tower that differs from transformers' ({model.architecture})",
            "Pass --language-model-only to serve text.",
        )
    if model.use_mla:
        _check_model_type(config, "multi-head latent attention (MLA)", _MLA_MODEL_TYPES)
    if model.is_hybrid or model.is_attention_free:
        feature = "state-space and linear-attention layers"
        _check_model_type(config, feature, _GATED_DELTA_NET_MODEL_TYPES)
    elif "linear_attention" in (getattr(model.hf_text_config, "layer_types", None) or ()):
        # As with the Transformers backend, which runs Jamba.
        raise_unsupported("linear-attention layers for which vLLM keeps no recurrent state")
    if config.cache_config.use_replayssm:
        raise_unsupported("ReplaySSM", "Remove --use-replayssm.")
    if model.is_mm_prefix_lm:
        raise_unsupported(
            "bidirectional attention over images", "Pass --language-model-only to serve text."
        )
    if model.enable_prompt_embeds:
        raise_unsupported("prompt embeddings", "Remove --enable-prompt-embeds.")
    if model.enable_sleep_mode:
        raise_unsupported("sleep mode", "Remove --enable-sleep-mode.")


def _check_model_type(config: VllmConfig, feature: str, model_types: tuple[str, ...]) -> None:
    if (model_type := config.model_config.hf_text_config.model_type) not in model_types:
        raise_unsupported(
            f"{feature} with model_type={model_type}",
            f"Choose a model of type {', '.join(model_types)}, or serve this one on a GPU.",
        )
    if config.lora_config is not None:
        raise_unsupported(f"LoRA with {feature}", "Merge the adapter, and remove --enable-lora.")


def check_kv_cache(config: VllmConfig, kv_cache_config: Any) -> None:
    """vLLM's CPU runner would fail an assertion as it prepares to copy recurrent state."""
    copies_state = config.model_config.is_hybrid and config.cache_config.enable_prefix_caching
    if copies_state and not kv_cache_config.has_mamba_layers:
        raise_unsupported(
            "prefix caching on a pipeline stage that has no recurrent layer",
            "Lower --pipeline-parallel-size, or pass --no-enable-prefix-caching.",
        )


def check_attention(backend: Any, selected: Any, selector_config: Any) -> None:
    names = [backend.get_name(), "CPU_MLA" if backend.is_mla() else "CPU_ATTN"]
    model = get_current_vllm_config().model_config
    if model is not None and model.hf_text_config.model_type == "gemma4_text":
        names.append("TRITON_ATTN")  # vLLM selects it for this model if the user selects none.
    if selected is not None and selected.name not in names:
        raise_unsupported(f"the attention backend {selected.name}", "Remove --attention-backend.")
    if reasons := backend.validate_configuration(
        device_capability=None, **selector_config._asdict()
    ):
        raise_unsupported(f"this model's attention ({'; '.join(reasons)})")
