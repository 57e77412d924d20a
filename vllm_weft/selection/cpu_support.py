"""Rejects by name, at start-up, the features that the CPU platform does not support."""

from typing import Any, NoReturn

from vllm.config import ModelConfig, VllmConfig, get_current_vllm_config

# By the text config's `model_type`. Other models with such layers call kernels of their own.
_MLA_MODEL_TYPES = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")
_GATED_DELTA_NET_MODEL_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")

# Prefixes. vLLM's code for these imports or launches GPU kernels on every platform.
_GPU_ONLY_ARCHITECTURES = (
    "BeamForCausalLM",
    "Dots3Note",
    "FlintForCausalLM",
    "HYV4VL",
    "Inkling",
    "MiniMaxM3Sparse",
    "MuseSpark",
)

QUANTIZATION_METHODS = ("fp8", "compressed-tensors", "gpt_oss_mxfp4")
QUANTIZATION_NEXT_STEP = "Serve an unquantized or FP8 checkpoint, without --quantization."


def raise_unsupported(
    feature: str, next_step: str = "Choose another model, or serve this one on a GPU."
) -> NoReturn:
    raise ValueError(f"vllm-weft's CPU platform does not support {feature}. {next_step}")


def check_architecture(architecture: str) -> None:
    """Runs before vLLM imports the model's module, which may fail without a GPU."""
    if architecture.startswith(_GPU_ONLY_ARCHITECTURES):
        raise_unsupported(f"GPU-only model code ({architecture})")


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
    _check_model_code(model)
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


def _check_model_code(model: ModelConfig) -> None:
    """Reject what vLLM's code for one family would crash on, or compute incorrectly."""
    architecture, text_config = model.architecture, model.hf_text_config
    if model.is_diffusion:
        raise_unsupported("diffusion decoding")
    if architecture.startswith("MiMoV2") and text_config.v_head_dim != text_config.head_dim:
        # The model selects a GPU attention backend without asking the platform.
        raise_unsupported("attention whose v_head_dim differs from head_dim")
    if model.mrope_num_dims > 3 and model.using_transformers_backend():
        raise_unsupported(
            "more than 3 M-RoPE sections in vLLM's Transformers backend", "Choose another model."
        )
    if architecture == "LagunaForCausalLM":
        raise_unsupported(
            "LagunaForCausalLM, for which vLLM does not load e_score_correction_bias",
            "Choose another model.",
        )
    if architecture == "Gemma3nForCausalLM":
        raise_unsupported(
            "Gemma3nForCausalLM, for which vLLM omits the per-layer embeddings",
            "Serve the multimodal checkpoint (Gemma3nForConditionalGeneration).",
        )
    if architecture == "Gemma3nForConditionalGeneration" and not model.supports_multimodal_inputs:
        raise_unsupported(
            "Gemma 3n without multimodal inputs, through which vLLM computes per-layer embeddings",
            "Remove --language-model-only, and allow an image or audio in --limit-mm-per-prompt.",
        )
    if (
        architecture.startswith("Qwen3OmniMoe")
        and (multimodal := model.multimodal_config) is not None
        and multimodal.get_limit_per_prompt("audio") == 0
    ):
        raise_unsupported(
            "Qwen3-Omni without audio, whose audio tower vLLM cannot build on the meta device",
            "Remove --language-model-only, and allow audio in --limit-mm-per-prompt.",
        )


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
