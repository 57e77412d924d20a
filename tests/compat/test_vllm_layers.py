import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding
from vllm.utils.torch_utils import LayerName

from vllm_weft.compat import vllm_layers


def test_layer_names_resolve_to_strings():
    resolve = vllm_layers.resolve_layer_name

    assert resolve("name") == resolve(LayerName("name")) == "name"


def test_kv_scales_are_tensors():
    layer = torch.nn.Module()
    set_default_quant_scales(layer, register_buffer=True)

    assert [scale.item() for scale in vllm_layers.get_kv_scales(layer)] == [1, 1]


def test_rotary_forward_can_be_replaced():
    with set_current_vllm_config(VllmConfig(compilation_config={"custom_ops": ["none"]})):
        rope = MRotaryEmbedding(16, 16, 64, 1e4, True, torch.float32)
    assert vllm_layers.uses_forward_native(rope)

    vllm_layers.set_forward_method(rope, vllm_layers.get_cos_sin_cache)

    assert not vllm_layers.uses_forward_native(rope)
    torch.testing.assert_close(rope(torch.ones(1).half()), rope.cos_sin_cache.half())
