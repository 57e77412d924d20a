"""Creates a model with random weights, and saves it as its publisher would."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support import models

MAX_PARAMETERS = 150e6


def create_model(model_class, config):
    with torch.device("meta"):
        num_parameters = model_class._from_config(config).num_parameters()
    assert num_parameters < MAX_PARAMETERS, f"the tiny model has {num_parameters} parameters"
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32, attn_implementation="eager")
    # Zeros and ones would hide a tensor that is not loaded.
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(0, 0.05)
        else:
            parameter.data += torch.randn_like(parameter) * 0.1
    models.randomize_gates(model)
    for module in model.modules():
        if type(module).__name__ == "XIELUActivation":  # vLLM keeps its scalars in bf16.
            module.bfloat16()
    return model.eval()


def save_model(model, directory):
    """Released checkpoints, which vLLM reads, nest CLIP and SigLIP towers in `vision_model`."""
    model.save_pretrained(directory)
    tensors = load_file(path := Path(directory, "model.safetensors"))
    for name, module in model.named_modules():
        if re.fullmatch(r"(CLIP|Siglip2?)VisionModel", type(module).__name__):
            pattern = rf"({name.rpartition('.')[2]}\.)(?!vision_model)"
            tensors = {
                re.sub(pattern, r"\1vision_model.", k, count=1): v for k, v in tensors.items()
            }
    if model.config.model_type == "qwen3_vl_moe":  # Its released experts are transposed.
        tensors |= {name: w.mT.contiguous() for name, w in tensors.items() if ".experts." in name}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
