"""Writes a local checkpoint's projections and experts in FP8, rounded to nearest.

    python -m benchmarks.quantize_checkpoint MODEL_DIRECTORY OUTPUT_DIRECTORY [--strategy channel]

It is for benchmarks and tests: it calibrates nothing, and knows only common layer names.
"""

import argparse
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from vllm_weft.ops.weight_format import FP8_BLOCK, FP8_CHANNEL, PackedWeight, quantize_weight

# For each scale strategy, the `quant_method` that most checkpoints with it have.
DEFAULT_METHODS = {"block": "fp8", "channel": "compressed-tensors", "tensor": "fp8"}
_PROJECTION = re.compile(r".*(_proj|_proj_with_mqa|in_proj_(qkv|z)|\.w[123])\.weight")
_GRANITE_EXPERTS = {
    "input_linear.weight": ("gate_proj", "up_proj"),
    "output_linear.weight": ("down_proj",),
}


def quantize_matrix(matrix: Tensor, strategy: str) -> PackedWeight:
    if strategy == "tensor":
        weight = quantize_weight(matrix.reshape(1, -1), FP8_CHANNEL)
        return weight._replace(values=weight.values.view_as(matrix), block_n=len(matrix))
    return quantize_weight(matrix, FP8_BLOCK if strategy == "block" else FP8_CHANNEL)


def create_quantization_config(method: str, strategy: str, *, is_static: bool) -> dict[str, Any]:
    """`is_static` is for activation scales in the checkpoint."""
    block_shape = [FP8_BLOCK.block_n, FP8_BLOCK.block_k] if strategy == "block" else None
    if method == "fp8":
        scheme = "static" if is_static else "dynamic"
        return {
            "quant_method": method,
            "activation_scheme": scheme,
            "weight_block_size": block_shape,
        }
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    inputs = {"strategy": "tensor" if is_static else "token", "dynamic": not is_static}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": strategy, "block_structure": block_shape},
        "input_activations": fp8 | inputs,
    }
    return {
        "quant_method": method,
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


def iterate_tensors(directory: Path) -> Iterator[tuple[str, Tensor]]:
    """Granite's stacked experts are split, since vLLM finds no scales under their names."""
    for path in sorted(directory.glob("*.safetensors")):
        for name, tensor in load_file(path).items():
            prefix, _, suffix = name.partition("_moe.")
            if not (projections := _GRANITE_EXPERTS.get(suffix)):
                yield name, tensor
                continue
            for index, expert in enumerate(tensor):
                for projection, matrix in zip(
                    projections, expert.chunk(len(projections)), strict=True
                ):
                    yield f"{prefix}_moe.experts.{index}.{projection}.weight", matrix


def save_checkpoint(
    source: Path, destination: Path, tensors: dict[str, Tensor], **config: Any
) -> None:
    """Write `tensors`, with the source's other files and these entries added to its config."""
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, destination / "model.safetensors", {"format": "pt"})
    path = destination / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config, indent=2))


def quantize_checkpoint(
    source: Path, destination: Path, method: str, strategy: str, *, is_static: bool = False
) -> dict[str, PackedWeight]:
    """Returns the quantized weights by name."""
    scale_suffix = "_scale_inv" if (method, strategy) == ("fp8", "block") else "_scale"
    tensors, weights = {}, {}
    for name, tensor in iterate_tensors(source):
        tensors[name] = tensor
        if _PROJECTION.fullmatch(name):
            weight = weights[name] = quantize_matrix(tensor, strategy)
            tensors[name] = weight.values
            tensors[name + scale_suffix] = weight.scale[0] if strategy == "tensor" else weight.scale
            if is_static:
                tensors[name.removesuffix("weight") + "input_scale"] = torch.ones(())
    config = create_quantization_config(method, strategy, is_static=is_static)
    ignored = [
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.dim() > 1 and name not in weights
    ]
    config["ignored_layers" if method == "fp8" else "ignore"] = sorted({"lm_head", *ignored})
    save_checkpoint(source, destination, tensors, quantization_config=config)
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--strategy", choices=DEFAULT_METHODS, default="block")
    options = parser.parse_args()
    method = DEFAULT_METHODS[options.strategy]
    quantize_checkpoint(options.model_directory, options.output_directory, method, options.strategy)


if __name__ == "__main__":
    main()
