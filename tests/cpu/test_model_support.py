"""What the CPU platform selects and rejects for models with MLA or recurrent state."""

from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from vllm_weft.report.records import Tokens
from vllm_weft.selection import cpu_support, defaults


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


@pytest.mark.parametrize("forced", [False, True])
def test_cpu_graph_is_disabled_for_recurrent_state_and_undeclared_layers(forced):
    hybrid_config = create_config("qwen3_next", is_hybrid=True)
    assert "recurrent state" in defaults.select_cpu_graph(hybrid_config, forced)

    config, layer = create_config("qwen3"), mock.Mock(spec=AttentionLayerBase)
    config.compilation_config.static_forward_context = {"attention": layer, "experts": object()}
    layer.impl = SimpleNamespace(kernel_selections={"cpu_graph": Tokens(1, 8)})
    assert defaults.select_cpu_graph(config, forced) == Tokens(1, 8)
    layer.impl = object()
    assert "does not declare" in defaults.select_cpu_graph(config, forced)
