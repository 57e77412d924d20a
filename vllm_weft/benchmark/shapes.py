"""The configs of well-known models, for benchmarks with random weights and no download."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_weft.benchmark.engine import EngineSpec

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}


def _create_shape(
    model_type: str,
    num_layers: int,
    hidden_size: int,
    num_heads: int,
    num_kv_heads: int,
    **overrides: Any,
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": num_layers,
        "hidden_size": hidden_size,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        **overrides,
    }


SHAPES = {
    "qwen3-30b-a3b": _create_shape(
        "qwen3_moe",
        48,
        2048,
        32,
        4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        **_QWEN3,
    ),
    "qwen3-8b": _create_shape("qwen3", 36, 4096, 32, 8, intermediate_size=12288, **_QWEN3),
    "qwen3-0.6b": _create_shape(
        "qwen3", 28, 1024, 16, 8, intermediate_size=3072, tie_word_embeddings=True, **_QWEN3
    ),
    # No kernel configuration was tuned on these.
    "llama-3.1-8b": _create_shape(
        "llama",
        32,
        4096,
        32,
        8,
        intermediate_size=14336,
        vocab_size=128256,
        max_position_embeddings=131072,
    ),
    "mixtral-3-layers": _create_shape(
        "mixtral", 3, 4096, 32, 8, intermediate_size=14336, vocab_size=32000
    ),
    "granite-1b-a400m": _create_shape(
        "granitemoe",
        24,
        1024,
        16,
        8,
        intermediate_size=512,
        num_local_experts=32,
        num_experts_per_tok=8,
        residual_multiplier=0.22,
        vocab_size=49155,
        max_position_embeddings=8192,
    ),
    # No model's. It checks a command in little time.
    "tiny-moe": _create_shape(
        "qwen3_moe",
        2,
        128,
        2,
        1,
        head_dim=64,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        vocab_size=512,
    ),
    # Text decoders. transformers' defaults give the sizes that these leave out.
    "qwen3.5-35b-a3b": _create_shape(
        "qwen3_5_moe_text", 40, 2048, 16, 2, mamba_ssm_dtype="float32", vocab_size=248320
    ),
    "glm-4.7-flash": _create_shape(
        "glm4_moe_lite", 47, 2048, 20, 20, first_k_dense_replace=1, vocab_size=154880
    ),
    "gemma-4-26b-a4b": _create_shape(
        "gemma4_text",
        30,
        2816,
        16,
        8,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        sliding_window=1024,
        intermediate_size=2112,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        final_logit_softcapping=30.0,
        vocab_size=262144,
    ),
}


def save_config(shape: str) -> Path:
    """Write the shape's model directory. Its path is stable, as it keys vLLM's compile cache."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm import envs

    from vllm_weft.compat.inductor import write_atomic

    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[SHAPES[shape]["model_type"]]
    config = AutoConfig.for_model(architectures=[architecture], dtype="bfloat16", **SHAPES[shape])
    directory = Path(envs.VLLM_CACHE_ROOT, "weft", "shapes", shape)
    write_atomic(str(directory / "config.json"), config.to_json_string(), make_dirs=True)
    return directory


def resolve_model(spec: EngineSpec, num_layers: int | None) -> EngineSpec:
    """Resolve a shape name to its directory. A shape or a truncated model gets dummy weights."""
    shape, flags = spec.model.strip().lower(), []
    is_shape = shape in SHAPES and not Path(spec.model).exists()
    if num_layers:
        flags = [f"--hf-overrides={json.dumps({'num_hidden_layers': num_layers})}"]
    if is_shape:
        spec = replace(spec, model=str(save_config(shape)))
        flags.append("--skip-tokenizer-init")
    if num_layers or is_shape:
        flags.append("--load-format=dummy")
    return replace(spec, flags=flags + spec.flags)
