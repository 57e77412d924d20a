"""Shrinks the default config of any of transformers' model types."""

import re

from tests.plugin.cpu.architectures.overrides import CONFIGS

VOCAB_SIZE = 1024
NUM_HEADS = 2
_LAYER_COUNTS = "num_hidden_layers", "num_layers", "n_layer", "depth"
_HEAD_COUNTS = "num_attention_heads", "num_heads", "n_head"
_HIDDEN_SIZES = "embed_dim", "hidden_size", "n_embd", "d_model"
# Applied to the fields that hold a positive integer. The first pattern that matches counts.
_SIZES = {
    r"vocab_size.*|.*_vocab_size": VOCAB_SIZE,
    r".*intermediate_size.*|.*ffn_(hidden_size|dim)|n_inner|(dense_|block_)?(mlp|ff)_dim": 96,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|top_k_experts|moe_k|moe_topk|moe_top_k": 2,
    r"n_group|num_expert_groups?": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"sliding_window(_size)?|attention_chunk_size": 16,
    r"[qo]_lora_rank|hidden_size_per_layer_input": 32,
    r"linear_num_(key|value)_heads": NUM_HEADS,
}


def _find_field(values, names):
    return next((name for name in names if isinstance(values.get(name), int)), None)


def _shrink_layers(values):
    """Keep the first layers, up to one of each type."""
    if not (name := _find_field(values, _LAYER_COUNTS)):
        return
    per_layer = [k for k, v in values.items() if isinstance(v, list) and len(v) == values[name] > 4]
    types = [values[key] for key in per_layer if isinstance(values[key][0], str)]
    count = max([2, *(kinds.index(kind) + 1 for kinds in types for kind in kinds)])
    for key, value in values.items():
        if key in per_layer:
            values[key] = value[:count]
        elif re.search(r"_index(es)?$|_indices$|_layers?$", key) and isinstance(value, list):
            values[key] = sorted({min(index, count - 1) for index in value})
        elif key == "per_layer_config" and value:
            values[key] = {index: item for index, item in value.items() if int(index) < count}
    values[name] = count


def _shrink_heads(values):
    """Keep the head size, to which rotary sections refer. Returns the old and new hidden size."""
    heads, hidden = _find_field(values, _HEAD_COUNTS), _find_field(values, _HIDDEN_SIZES)
    if not (heads and hidden):
        return {}
    head_size = values.get("head_dim") or values[hidden] // values[heads]
    for key, value in values.items():
        if re.search("key_value_heads|kv_heads", key) and isinstance(value, int):
            values[key] = NUM_HEADS if value == values[heads] else 1
    values[heads] = NUM_HEADS
    return {values[hidden]: NUM_HEADS * head_size}


def _list_configs(values):
    yield values
    for key, value in values.items():
        if key.endswith("_config") and isinstance(value, dict):
            yield from _list_configs(value)


def _merge(values, overrides):
    for key, value in overrides.items():
        if key.endswith("_config") and isinstance(values.get(key), dict) and value:
            _merge(values[key], value)
        else:
            values[key] = value


def create_tiny_config(config_class):
    default = config_class()
    values = default.to_dict()
    configs = list(_list_configs(values))
    own_sizes = [_shrink_heads(config) for config in configs]
    # A projector names the sizes of the parts that it joins. The text model's take precedence.
    shared_sizes = {}
    for config, sizes in zip(configs, own_sizes, strict=True):
        is_text = config is values.get("text_config")
        shared_sizes = shared_sizes | sizes if is_text else sizes | shared_sizes
    special_ids = {}
    for config, sizes in zip(configs, own_sizes, strict=True):
        _shrink_layers(config)
        for key, value in config.items():
            size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, key)), None)
            if re.search(r"token_(id|index)$", key) and isinstance(value, list):
                config[key] = 2
            elif type(value) is not int or value <= 0:
                continue
            elif size:
                config[key] = size
            elif re.search(r"token_(id|index)$", key) and value > 2:
                config[key] = special_ids.setdefault(value, VOCAB_SIZE - 1 - len(special_ids))
            elif re.search(r"hidden|embed_dim|n_embd|d_model|proj.*dim|output_dim", key):
                is_own = key == _find_field(config, _HIDDEN_SIZES)
                config[key] = (sizes if is_own else sizes | shared_sizes).get(value, value)
    if "out_hidden_size" in (vision := values.get("vision_config") or {}):
        vision["out_hidden_size"] = values["text_config"]["hidden_size"]
    _merge(values, CONFIGS.get(config_class.model_type, {}))
    return config_class.from_dict(values)
