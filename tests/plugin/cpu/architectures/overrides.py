"""What a tiny model of a type needs beyond the general rules, by model type."""

from tests.support.models import FAMILIES

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_LLAMA4 = {"num_experts_per_tok": 1}
_GLM_ROPE = {
    "attention_bias": True,
    "rope_parameters": _ROPE | {"mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5},
}
_QWEN_ROPE = {"rope_parameters": _ROPE | {"mrope_section": [16, 24, 24]}}
_QWEN3_ROPE = _ROPE | {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
_QWEN3_5_ROPE = _QWEN3_ROPE | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
_AUDIO = {"encoder_layers": 1, "encoder_attention_heads": 2, "d_model": 128}
# transformers skips the merger if `insert_layer_id` exceeds the tower's depth; vLLM does not.
_MINICPMV = {"insert_layer_id": 0, "vision_config": {"insert_layer_id": 0}}
_GEMMA3N = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "intermediate_size": 96,
    "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0],
}

# Fields that transformers' defaults leave unset, or that released configs have and vLLM reads.
CONFIGS = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    # transformers' vision model does not apply this scale.
    "cohere2_vision": {"text_config": {"logit_scale": 1.0}},
    "cohere_compass": {
        "tie_word_embeddings": True,
        "text_config": {
            "tie_word_embeddings": True,
            "logit_scale": 1.0,
            "rope_parameters": {"full_attention": _QWEN3_ROPE},
        },
    },
    "aria": {"projector_patch_to_query_dict": {900: 256}},
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp"] + ["full_attention", "mlp"] * 2,
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    },
    "emu3": {
        "vocabulary_map": {"<image>": 1000, "<|extra_200|>": 1001}
        | {f"<|visual token {index:06}|>": 1002 + index for index in range(16)},
        "vq_config": {"base_channels": 32, "codebook_size": 16, "hidden_size": 128, "embed_dim": 4},
    },
    "gemma3n_text": _GEMMA3N,
    "gemma3n": {
        "text_config": _GEMMA3N,
        "vision_config": {
            "model_args": {"channel_multiplier": 0.1},
            "vocab_size": 16,
            "vocab_offset": 1024,
        },
        "audio_config": {
            "hidden_size": 32,
            "conf_num_hidden_layers": 1,
            "vocab_size": 16,
            "vocab_offset": 1040,
        },
    },
    "hunyuan_vl": {
        "text_config": {"head_dim": 128, "rope_parameters": _ROPE | {"mrope_section": [16] * 4}}
    },
    "minicpmv4_6": _MINICPMV,
    "minicpmv4_7": _MINICPMV | {"newline_id": 4, "text_config": {"rope_parameters": _QWEN3_5_ROPE}},
    "qianfan_ocr": {
        "min_dynamic_patch": 1,
        "max_dynamic_patch": 1,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "force_image_size": 448,
        "select_layer": -1,
        "ps_version": "v2",
    },
    "qwen2_5_omni_thinker": {
        "audio_config": _AUDIO,
        "text_config": _QWEN_ROPE,
        "vision_config": {"hidden_size": 160},
    },
    "qwen3_omni_moe_thinker": {
        "audio_config": _AUDIO,
        "text_config": {"rope_parameters": _QWEN3_ROPE, "head_dim": 128, "hidden_size": 256},
        "vision_config": {
            "out_hidden_size": 256,
            "image_size": 768,
            "apply_vit_abs_pos_embed": True,
        },
    },
    "moss_transcribe_diarize": {"audio_config": {"scale_embedding": False}},
    "step3p7": {
        "vision_config": {
            "output_dim": None,
            "use_abs_posemb": True,
            "use_cls_token": False,
            "use_rope2d": True,
            "use_ln_pre": True,
            "use_ln_post": False,
        },
        "text_config": {
            "architectures": ["Step3p5ForCausalLM"],
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "num_sliding_attention_heads": 4,
            "sliding_window": 16,
            "layer_types": ["full_attention", "sliding_attention"] * 2,
            "need_fp32_gate": True,
            "norm_expert_weight": True,
            "use_moe_router_bias": True,
            "use_head_wise_attn_gate": True,
            "moe_router_activation": "sigmoid",
        },
    },
    "idefics3": {"scale_factor": 1},
    "smolvlm": {"scale_factor": 1},
    "paddleocr_vl": {"text_config": _QWEN_ROPE},
    "llama4_text": _LLAMA4,
    "llama4": {"text_config": _LLAMA4},
    "gemma4": {"vision_config": {"num_hidden_layers": 1, "intermediate_size": 96}},
    "qwen3_vl_moe": {"text_config": {"rope_parameters": _QWEN3_ROPE, "norm_topk_prob": True}},
    "lfm2": {"block_dim": 160, "layer_types": ["conv", "full_attention"]},
    "minicpm_ocr": {"tie_word_embeddings": False, "text_config": {"tie_word_embeddings": False}},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "deepseek_v3": {key: FAMILIES["deepseek_v3"][key] for key in ("topk_method", "scoring_func")},
    "falcon": {"ffn_hidden_size": 512},
    "glm4_moe": {"head_dim": 64},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "glm4v": {"text_config": _GLM_ROPE},
    "glm4v_moe": {"text_config": _GLM_ROPE | {"head_dim": 128, "use_qk_norm": False}},
    "glm_ocr": {
        "text_config": {
            "head_dim": 64,
            "intermediate_size": 384,
            "rope_parameters": _ROPE | {"mrope_section": [8, 12, 12], "partial_rotary_factor": 1.0},
        }
    },
    "granite4_vision": {
        "downsample_rate": "1/7",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hy_v3": {
        "first_k_dense_replace": 1,
        "expert_hidden_dim": 96,
        "route_norm": True,
        "qk_norm": True,
    },
    "minimax_m2": {"rotary_dim": 128, "scoring_func": "sigmoid", "use_routing_bias": True},
    "muse_glimmer": {"out_hidden_size": 768},
    "nemotron": {"num_key_value_heads": 1},
    "qwen2_vl": {"vision_config": {"hidden_size": 256}, "text_config": _QWEN_ROPE},
    "qwen2_5_vl": {"text_config": _QWEN_ROPE},
    "qwen3_vl": {"text_config": {"rope_parameters": _QWEN3_ROPE}},
    "qwen3_5": {"text_config": {"rope_parameters": _QWEN3_5_ROPE}},
    "qwen3_5_moe": {"text_config": {"rope_parameters": _QWEN3_5_ROPE}},
}
_LOOP = {"core_start": 1, "core_end": 2, "num_passes": 2, "gate_rank": 1, "is_varloop": True}
# What vLLM's own config classes need in the text config to parse transformers' defaults.
DEFAULT_TEXT_FIELDS = {
    "inkling2_loop": {"loop_config": _LOOP, "attn_res_normalize_values": True},
    "muse_spark": {"num_shared_experts": 0},
}
ENGINES = {
    # The platform rejects an audio limit of 0 for this model.
    "qwen3_omni_moe_thinker": {"limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 1}},
    # transformers' config drops these names, which vLLM reads.
    "step3p7": {
        "hf_overrides": {
            "vision_config": {"width": 192, "layers": 2, "heads": 2, "ls_init_value": 0.1}
        }
    },
    # vLLM follows Cohere's training, whose window has one token more than transformers'.
    "cohere2": {"hf_overrides": {"sliding_window": 15}},
    "cohere2_moe": {"hf_overrides": {"sliding_window": 15}},
    "cohere2_vision": {"hf_overrides": {"text_config": {"sliding_window": 15}}},
    "llama4_text": {"block_size": 16},
    "llama4": {"block_size": 16},
}
# The type whose image and video processors the released checkpoints name.
PROCESSOR_TYPES = {
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm4v",
    "qwen2_5_omni_thinker": "qwen2_5_omni",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe",
    "qwen3_vl_moe": "qwen3_vl",
}
_CLIP = {"patch_size": 14, "num_additional_image_tokens": 1}
_CLIP |= {"vision_feature_select_strategy": "default"}
_IDEFICS = {
    "image_processor": {"do_image_splitting": False, "max_image_size": {"longest_edge": 224}},
    "processor": {"image_seq_len": 49},
}
# Arguments of the processor, of its parts and of its call, and extra tokens for its tokenizer.
PROCESSORS = {
    "blip-2": {
        "processor": {"num_query_tokens": 32},
        "image_processor": {"size": {"height": 224, "width": 224}},
    },
    "cosmos3_edge": {"call": {"return_mm_token_type_ids": True}},
    "emu3": {"image_processor": {"min_pixels": 32**2, "max_pixels": 64**2}},
    "gemma3n": {"tokens": ["\n" * length for length in range(1, 5)]},
    "llava": {"processor": _CLIP},
    "llava_next": {"processor": _CLIP},
    "llava_onevision": {"processor": {"num_image_tokens": 729}},
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "mistral3": {"processor": {"patch_size": 14, "spatial_merge_size": 2}},
}
# These take no images, or their default processors do not fit vLLM's, so
# only their text decoder is checked.
TEXT_ONLY = {
    *("gemma4", "granite4_vision", "internvl", "llama4", "llava_next_video"),
    *("moss_transcribe_diarize", "qianfan_ocr", "qwen3_5", "qwen3_5_moe", "step3p7"),
}
# Types for which no config satisfies both libraries.
NOT_BUILT = {
    # vLLM reads the flat config of the checkpoint's remote code, where `moe_num_experts` is a list
    # by modality. transformers' config is nested, and requires an integer.
    "ernie4_5_vl_moe",
}
