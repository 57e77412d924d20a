"""Tiny quantized checkpoints, each beside its dequantized copy in fp32."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from benchmarks.quantize_checkpoint import iterate_tensors, quantize_checkpoint, save_checkpoint
from tests.support.models import get_config, randomize_norms, save_tiny_model
from vllm_weft.ops.weight_format import MXFP4, quantize_weight

# Two ranks' shards are whole blocks of 128 in the dense layers. They split the experts' blocks.
_SIZES = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 32}
_FAMILY_SIZES = {
    "qwen3": {"intermediate_size": 512},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 384},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 256},
    "deepseek_v3": {
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "head_dim": 16,
        "moe_intermediate_size": 128,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 3,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "mixtral": {"num_local_experts": 4, "intermediate_size": 256},
}


class Checkpoint(NamedTuple):
    model: Path
    dequantized: Path


def _save_with_varied_scales(family: str, directory: Path, overrides: dict) -> Path:
    """Random weights have nearly equal maxima, which would hide a scale of the wrong block."""
    sizes = _SIZES | {"num_hidden_layers": 2} | _FAMILY_SIZES[family] | overrides
    source = save_tiny_model(family, directory / "random", **sizes)
    tensors = dict(iterate_tensors(source))
    for tensor in tensors.values():
        if tensor.dim() == 2:
            tensor.view(-1)[torch.randint(tensor.numel(), (12,))] *= 10
    save_checkpoint(source, directory / "source", tensors)
    return directory / "source"


def save_fp8_model(
    directory: Path,
    family: str,
    method: str,
    strategy: str,
    *,
    is_static: bool = False,
    **overrides,
) -> Checkpoint:
    source = _save_with_varied_scales(family, directory, overrides)
    checkpoint = Checkpoint(directory / "quantized", directory / "dequantized")
    weights = quantize_checkpoint(source, checkpoint.model, method, strategy, is_static=is_static)
    dequantized = {name: weight.dequantize() for name, weight in weights.items()}
    save_checkpoint(source, checkpoint.dequantized, dict(iterate_tensors(source)) | dequantized)
    return checkpoint


def save_gpt_oss(directory: Path, *, is_quantized: bool, **overrides) -> Checkpoint:
    """Two ranks split the five MXFP4 blocks of an expert unevenly."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    options = {
        "num_hidden_layers": 2,
        "intermediate_size": 160,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 4,
        "sliding_window": 16,
        "rms_norm_eps": 1e-5,  # vLLM's gpt-oss has this constant.
        "max_position_embeddings": 131072,
    }
    config = AutoConfig.for_model("gpt_oss", **(get_config("llama") | options | overrides))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    randomize_norms(model)
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "sinks")):
            parameter.data.normal_(0, 0.5)
        elif name.endswith("gate_up_proj"):  # Takes some values past the clamp.
            parameter.data *= 4
    model.save_pretrained(source := directory / "source")
    if not is_quantized:
        return Checkpoint(source, source)

    tensors = load_file(source / "model.safetensors")
    dequantized = dict(tensors)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = quantize_weight(tensors.pop(name).mT.contiguous(), MXFP4)
        tensors[f"{name}_blocks"] = weight.values.unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = weight.scale
        dequantized[name] = weight.dequantize().mT.contiguous()
    checkpoint = Checkpoint(directory / "quantized", directory / "dequantized")
    save_checkpoint(
        source, checkpoint.model, tensors, quantization_config={"quant_method": "mxfp4"}
    )
    save_checkpoint(source, checkpoint.dequantized, dequantized)
    return checkpoint
