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
    if config.model_type == "dory":  # vLLM assumes unit-norm embeddings, as nGPT trains them.
        weight = model.get_input_embeddings().weight
        weight.data /= weight.norm(dim=-1, keepdim=True)
    for module in model.modules():
        if type(module).__name__ == "XIELUActivation":  # vLLM keeps its scalars in bf16.
            module.bfloat16()
    return model.eval()


def _split_dory_layer(name):
    """Its checkpoints number attention and MLP as two layers, which transformers does not save."""
    if not (match := re.search(r"layers\.(\d+)\.(self_attn|lambda_1|mlp|lambda_2)", name)):
        return name
    index = 2 * int(match[1]) + (match[2] in ("mlp", "lambda_2"))
    module = {"lambda_1": "attn_alpha", "lambda_2": "mlp_alpha"}.get(match[2], "mixer")
    return name.replace(match[0], f"layers.{index}.{module}")


def _rename_tensor(model_type, name):
    """The name that vLLM reads, where transformers saves another."""
    if model_type == "dory":
        return _split_dory_layer(name)
    if model_type.endswith("_thinker"):  # A checkpoint also holds the speech decoder.
        return f"thinker.{name}"
    if model_type == "qianfan_ocr":  # transformers renames the decoder's layers like the tower's.
        return name.replace("language_model.model.encoder.", "language_model.model.")
    if model_type == "cosmos3_edge" and ".visual." in name:  # And here the tower's MLPs.
        return name.replace("up_proj", "fc1").replace("down_proj", "fc2")
    return name


def save_model(model, directory):
    """Released checkpoints, which vLLM reads, nest CLIP and SigLIP towers in `vision_model`."""
    model.save_pretrained(directory)
    model_type = model.config.model_type
    tensors = load_file(path := Path(directory, "model.safetensors"))
    for name, module in model.named_modules():
        if re.fullmatch(r"(CLIP|Siglip2?)VisionModel", type(module).__name__):
            pattern = rf"({name.rpartition('.')[2]}\.)(?!vision_model)"
            tensors = {
                re.sub(pattern, r"\1vision_model.", k, count=1): v for k, v in tensors.items()
            }
    if model_type == "qwen3_vl_moe":  # Its released experts are transposed.
        tensors |= {name: w.mT.contiguous() for name, w in tensors.items() if ".experts." in name}
    if model_type == "cosmos3_edge":  # vLLM reads the subdirectories of a Diffusers pipeline.
        path = Path(directory, "transformer", path.name)
        path.parent.mkdir()
    tensors = {_rename_tensor(model_type, name): w.clone() for name, w in tensors.items()}
    save_file(tensors, path, {"format": "pt"})
