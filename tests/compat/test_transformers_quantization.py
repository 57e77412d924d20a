from vllm_weft.compat.transformers_quantization import should_convert_module


def test_a_name_covers_its_children_and_no_sibling():
    assert not should_convert_module("model.layers.1.mlp.up_proj", ["model.layers.1"])
    assert should_convert_module("model.layers.11.mlp.up_proj", ["model.layers.1"])
    assert should_convert_module("model.layers.1.mlp.gate_proj", ["model.layers.1.mlp.gate"])
