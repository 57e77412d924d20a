"""What the CPU platform selects and rejects, by model family."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm import EngineArgs
from vllm.config import MultiModalConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from vllm_weft.plugin.cpu.model_configs import complete_multimodal_config
from vllm_weft.report.records import Tokens
from vllm_weft.selection import cpu_support
from vllm_weft.selection.feature import LoadedModel
from vllm_weft.selection.features.cpu_graph import CpuGraph, ReplayableAttention


def create_config(model_type, *, is_hybrid=False, use_mla=False):
    config = mock.Mock(kv_transfer_config=None, speculative_config=None, lora_config=None)
    config.device_config.device_type = "cpu"
    config.cache_config = SimpleNamespace(cache_dtype="auto", use_replayssm=False)
    config.parallel_config.world_size_across_dp = 1
    config.compilation_config.mode.name = "VLLM_COMPILE"
    config.compilation_config.backend = "inductor"
    config.compilation_config.static_forward_context = {}
    config.model_config = SimpleNamespace(
        hf_text_config=SimpleNamespace(model_type=model_type),
        architecture="Qwen3ForCausalLM",
        hf_config=SimpleNamespace(model_type=model_type),
        runner_type="generate",
        is_hybrid=is_hybrid,
        use_mla=use_mla,
        quantization=None,
        is_attention_free=False,
        is_mm_prefix_lm=False,
        is_diffusion=False,
        mrope_num_dims=0,
        multimodal_config=None,
        is_encoder_decoder=False,
        enable_prompt_embeds=False,
        enable_sleep_mode=False,
    )
    return config


@pytest.mark.parametrize(
    ("supported", "unsupported", "layers"),
    [
        ("qwen3_next", "nemotron_h", {"is_hybrid": True}),
        ("deepseek_v3", "deepseek_v4", {"use_mla": True}),
    ],
)
def test_other_model_types_and_lora_are_rejected(supported, unsupported, layers):
    config = create_config(supported, **layers)
    cpu_support.check_config(config)
    config.lora_config = object()
    with pytest.raises(ValueError, match="LoRA with"):
        cpu_support.check_config(config)
    with pytest.raises(ValueError, match=f"model_type={unsupported}.*{supported}"):
        cpu_support.check_config(create_config(unsupported, **layers))


def test_linear_attention_without_recurrent_state_is_rejected():
    config = create_config("jamba")
    config.model_config.hf_text_config.layer_types = ["linear_attention", "full_attention"]
    with pytest.raises(ValueError, match="keeps no recurrent state"):
        cpu_support.check_config(config)


def create_attention_config(v_head_dim):
    return SimpleNamespace(model_type="mimo_v2_flash", head_dim=192, v_head_dim=v_head_dim)


@pytest.mark.parametrize(
    ("supported", "unsupported", "message"),
    [
        ({}, {"is_diffusion": True}, "diffusion decoding"),
        ({}, {"architecture": "LagunaForCausalLM"}, "e_score_correction_bias"),
        ({}, {"architecture": "Gemma3nForCausalLM"}, "omits the per-layer embeddings"),
        (
            {"architecture": "Gemma3nForConditionalGeneration", "supports_multimodal_inputs": True},
            {"supports_multimodal_inputs": False},
            "Gemma 3n without multimodal inputs",
        ),
        (
            {
                "architecture": "MiMoV2FlashForCausalLM",
                "hf_text_config": create_attention_config(192),
            },
            {"hf_text_config": create_attention_config(128)},
            "v_head_dim differs from head_dim",
        ),
        (
            {"mrope_num_dims": 3, "using_transformers_backend": lambda: True},
            {"mrope_num_dims": 4},
            "more than 3 M-RoPE sections",
        ),
        (
            {"mrope_num_dims": 4, "using_transformers_backend": lambda: False},
            {"using_transformers_backend": lambda: True},
            "more than 3 M-RoPE sections",
        ),
        (
            {"architecture": "Qwen3OmniMoeThinkerForConditionalGeneration"},
            {"multimodal_config": MultiModalConfig(language_model_only=True)},
            "Qwen3-Omni without audio",
        ),
    ],
)
def test_unsupported_model_code_is_rejected_with_its_cause(supported, unsupported, message):
    config = create_config("qwen3")
    vars(config.model_config).update(supported)
    cpu_support.check_config(config)
    vars(config.model_config).update(unsupported)
    with pytest.raises(ValueError, match=message):
        cpu_support.check_config(config)


@pytest.mark.parametrize(
    "architecture",
    ["Dots3NoteForCausalLM", "HYV4VLForConditionalGeneration", "Inkling2ForConditionalGeneration"],
)
def test_gpu_only_architecture_is_rejected_before_its_import(architecture, tmp_path):
    config = {"model_type": "qwen3", "architectures": [architecture]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = EngineArgs(str(tmp_path), skip_tokenizer_init=True)
    with pytest.raises(ValueError, match=rf"GPU-only model code \({architecture}\)"):
        arguments.create_engine_config()


@pytest.mark.parametrize(
    ("model_type", "fields", "expected"),
    [
        ("minicpmv4_7", {}, True),
        ("minicpmv4_7", {"uses_mrope_canvas": False}, False),
        ("minicpmv4_7", {"mrope_mode": "sequential"}, None),
        ("minicpmv4_6", {}, None),
    ],
)
def test_canvas_positions_are_the_default_of_minicpm_v_4_7(model_type, fields, expected):
    hf_config = SimpleNamespace(model_type=model_type, **fields)
    complete_multimodal_config(hf_config)
    assert getattr(hf_config, "uses_mrope_canvas", None) is expected


@pytest.mark.parametrize("forced", [False, True])
def test_cpu_graph_is_disabled_for_recurrent_state_and_undeclared_layers(forced):
    hybrid_config = create_config("qwen3_next", is_hybrid=True)
    assert "recurrent state" in CpuGraph().select(hybrid_config, forced)

    config, layer = create_config("qwen3"), mock.Mock(spec=AttentionLayerBase)
    config.compilation_config.static_forward_context = {"attention": layer, "experts": object()}
    layer.impl = ReplayableAttention()
    assert CpuGraph().select(config, forced) == Tokens(1, 8)
    with mock.patch("vllm.compilation.counter.compilation_counter.num_models_seen", 1):
        assert CpuGraph().get_model_reason(LoadedModel(config, [])) is None
    layer.impl = object()
    assert "does not declare" in CpuGraph().get_model_reason(LoadedModel(config, []))
