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
ENGINES = {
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
    "qwen3_vl_moe": "qwen3_vl",
}
_CLIP = {"patch_size": 14, "num_additional_image_tokens": 1}
_CLIP |= {"vision_feature_select_strategy": "default"}
_IDEFICS = {
    "image_processor": {"do_image_splitting": False, "max_image_size": {"longest_edge": 224}},
    "processor": {"image_seq_len": 49},
}
# Arguments of the processor and of its parts.
PROCESSORS = {
    "llava": {"processor": _CLIP},
    "llava_next": {"processor": _CLIP},
    "llava_onevision": {"processor": {"num_image_tokens": 729}},
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "mistral3": {"processor": {"patch_size": 14, "spatial_merge_size": 2}},
}
# The default processors of these do not fit vLLM's, so only their text decoder is checked.
TEXT_ONLY = {
    *("gemma4", "granite4_vision", "internvl", "llama4", "llava_next_video"),
    *("qwen3_5", "qwen3_5_moe"),
}
# For these, the rules and overrides give no tiny checkpoint, config or processor that vLLM reads.
NOT_BUILT = {
    *("aria", "blip-2", "cosmos3_edge", "diffusion_gemma", "dots3_note_text", "emu3"),
    *("dory", "ernie4_5_vl_moe", "hunyuan_vl", "hy_v4_vl", "inkling2", "inkling2_loop"),
    *("laguna", "mimo_v2_flash", "moss_transcribe_diarize", "muse_spark", "qianfan_ocr"),
    *("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker", "step3p7"),
}
