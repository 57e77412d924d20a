"""Builds a vision model's processor from its classes' defaults, with a word-level tokenizer."""

import inspect
import re

import tokenizers
import transformers

from tests.plugin.cpu.architectures.overrides import PROCESSOR_TYPES, PROCESSORS
from tests.plugin.cpu.architectures.tiny_config import VOCAB_SIZE

NUM_WORDS = 500
_SPECIAL_TOKEN = re.compile(r"<\|?[\w▁:.-]+\|?>|</\w+>|\[[A-Z_]+\]")


def _create_tokenizer(processor_class, placeholder, extra_tokens):
    """It knows the special tokens that the processor's source names."""
    classes = [cls for cls in processor_class.__mro__ if ".models." in cls.__module__]
    source = "".join(inspect.getsource(cls) for cls in classes)
    placeholders = _SPECIAL_TOKEN.findall(placeholder or "")
    special = list(dict.fromkeys(placeholders + _SPECIAL_TOKEN.findall(source) + extra_tokens))
    # A processor has a default for the tokens that it looks up with `hasattr` or `getattr`.
    optional = re.findall(r'attr\(\s*tokenizer,\s*"(\w+_token)', source)
    names = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)) - set(optional)
    named = {name: f"<|{name}|>" for name in sorted(names) if name[:3] not in ("bos", "eos", "pad")}
    if "image_token" in named and placeholders:
        named["image_token"] = placeholders[len(placeholders) // 2]
    words = [f"w{index}" for index in range(NUM_WORDS)] + [*special, *named.values()]
    words = list(dict.fromkeys(words))
    words += [f"u{index}" for index in range(VOCAB_SIZE - len(words))]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w3"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        extra_special_tokens=named,
        pad_token="<pad>" if "<pad>" in vocabulary else "u0",
        bos_token="u1",
        eos_token="u2",
    )


def _create_part(part_class, vision_config, options):
    """An image or video processor, with the model's patch and image sizes."""
    if isinstance(part_class, dict):
        part_class = part_class.get("torchvision") or part_class["pil"]
    default, sizes = part_class(), {}
    patch_size, image_size = (getattr(vision_config, n, None) for n in ("patch_size", "image_size"))
    if isinstance(patch_size, int) and isinstance(getattr(default, "patch_size", None), int):
        sizes["patch_size"] = patch_size
    if isinstance(image_size, int) and getattr(default, "crop_size", None):
        square = {"height": image_size, "width": image_size}
        sizes |= {"crop_size": square, "size": {"shortest_edge": image_size}}
    return part_class(**sizes | options)


def save_processor(config, placeholder, directory):
    """Also gives `config` the tokenizer's special ids."""
    options = PROCESSORS.get(config.model_type, {})
    config_class = transformers.CONFIG_MAPPING[
        PROCESSOR_TYPES.get(config.model_type, config.model_type)
    ]
    processor_class = transformers.PROCESSOR_MAPPING[config_class]
    tokenizer = _create_tokenizer(processor_class, placeholder, options.get("tokens", []))
    mappings = {
        "image_processor": transformers.IMAGE_PROCESSOR_MAPPING,
        "video_processor": transformers.VIDEO_PROCESSOR_MAPPING,
        "feature_extractor": transformers.FEATURE_EXTRACTOR_MAPPING,
    }
    parts = {"tokenizer": tokenizer}
    for name in set(processor_class.get_attributes()) - {"tokenizer"}:
        part_class = mappings[name][config_class]
        parts[name] = _create_part(
            part_class, getattr(config, "vision_config", None), options.get(name, {})
        )
    processor = processor_class(**parts, **options.get("processor", {}))
    for key in config.to_dict():
        name = re.sub(r"_(id|index)$", "", key)
        name = name.removesuffix("_token") + "_token"
        token = str(getattr(processor, name, None) or getattr(tokenizer, name, None))
        if key.endswith(("_id", "_index")) and token in tokenizer.get_vocab():
            setattr(config, key, tokenizer.convert_tokens_to_ids(token))
    if config.model_type.endswith("_thinker"):
        config.vision_start_token_id = tokenizer.convert_tokens_to_ids("<|vision_start|>")
    if config.model_type == "emu3":
        config.vocabulary_map["<image>"] = processor.image_token_id
    processor.save_pretrained(directory)
    return processor
