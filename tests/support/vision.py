"""Tiny random Qwen vision models with a processor of their own, and prompts that hold an image."""

from pathlib import Path

import numpy
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support import models

_SPECIAL = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
START, IMAGE, END, VIDEO = range(models.VOCAB_SIZE - len(_SPECIAL), models.VOCAB_SIZE)
NUM_DEEPSTACK_LAYERS = 2
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_VISION = {
    "depth": NUM_DEEPSTACK_LAYERS,
    "hidden_size": 96,
    "intermediate_size": 96,
    "num_heads": 12,
    "out_hidden_size": 192,
    "num_position_embeddings": 16,
}
_COMMON = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
    "initializer_range": 0.08,
}


def _save_processor(directory: Path) -> None:
    import tokenizers
    import transformers

    words = [f"w{index}" for index in range(START)] + _SPECIAL
    vocabulary = tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="w0")
    backend = tokenizers.Tokenizer(vocabulary)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, additional_special_tokens=_SPECIAL, eos_token="w2", pad_token="w0"
    )
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        video_processor=transformers.Qwen3VLVideoProcessor(**sizes),
        tokenizer=tokenizer,
    ).save_pretrained(directory)


def save_tiny_qwen3_5(directory: Path) -> Path:
    """As Qwen3.5 is released: the text decoder, with M-RoPE and a vision tower."""
    import transformers

    _save_processor(directory)
    rope = _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    text_config = models.get_config("qwen3_5_moe_text") | {"rope_parameters": rope}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text_config, vision_config=dict(_VISION), **_COMMON
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5MoeForConditionalGeneration(config)
    models.randomize_norms(model)
    models.randomize_gates(model)
    model.save_pretrained(directory)
    return directory


def save_tiny_vision_model(directory: Path) -> Path:
    """A Qwen3-VL-MoE."""
    import transformers

    _save_processor(directory)
    config = transformers.Qwen3VLMoeConfig(
        text_config=models.get_config("qwen3_moe")
        # transformers detects transposed expert weights by shape, so none may be square.
        | {"moe_intermediate_size": 64}
        | {"rope_parameters": _ROPE | {"mrope_section": [6, 5, 5]}},
        vision_config=_VISION | {"deepstack_visual_indexes": list(range(NUM_DEEPSTACK_LAYERS))},
        **_COMMON,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    models.randomize_norms(model)
    model.save_pretrained(directory)
    # vLLM reads the experts as Qwen released them, which is the transpose of what was just saved.
    weights = load_file(directory / "model.safetensors")
    weights |= {name: w.mT.contiguous() for name, w in weights.items() if ".experts." in name}
    save_file(
        {name: w.clone() for name, w in weights.items()},
        directory / "model.safetensors",
        {"format": "pt"},
    )
    return directory


def create_image_prompt(height: int, width: int) -> dict:
    """Each 32 by 32 pixels become a token."""
    pixels = numpy.random.default_rng(0).integers(256, size=(height, width, 3), dtype=numpy.uint8)
    return {
        "prompt_token_ids": [7, START, IMAGE, END, 11],
        "multi_modal_data": {"image": Image.fromarray(pixels)},
    }


def generate_with_transformers(directory: Path, prompt: dict, new_tokens: int) -> models.Completion:
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(directory)
    image = processor.image_processor(prompt["multi_modal_data"]["image"], return_tensors="pt")
    token_ids, num_image_tokens = (
        prompt["prompt_token_ids"],
        int(image["image_grid_thw"].prod()) // 4,
    )
    token_ids = [
        *token_ids[: token_ids.index(IMAGE)],
        *[IMAGE] * num_image_tokens,
        *token_ids[token_ids.index(IMAGE) + 1 :],
    ]

    def forward(token_ids):
        return model(token_ids, mm_token_type_ids=(token_ids == IMAGE).long(), **image)

    return models.generate_greedy(forward, token_ids, new_tokens)
