from types import SimpleNamespace

import torch
from vllm.model_executor.layers import linear
from vllm.model_executor.models import registry

from tests.compat.upstream import get_parameter_names, get_self_attributes
from vllm_weft.compat import vllm_cpu_layers
from vllm_weft.compat.vllm_layers import resolve_layer_name


def test_layer_name_round_trip():
    assert resolve_layer_name(vllm_cpu_layers.encode_layer_name("layers.0")) == "layers.0"


def test_convolution_weight_is_not_packed_on_a_cpu_with_bf16_instructions(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(linear.current_platform, "is_cpu", lambda: True)
    weight = torch.randn(32, 1, 4, dtype=torch.bfloat16)
    layer = SimpleNamespace(weight=weight.clone())

    vllm_cpu_layers.disable_weight_packing(layer)
    linear.UnquantizedLinearMethod().process_weights_after_loading(layer)

    assert torch.equal(layer.weight, weight)


def test_registry_inspects_model_classes_through_the_patched_method():
    methods = registry._ModelRegistry

    assert get_parameter_names(methods._try_inspect_model_cls) == ["self", "model_arch"]
    assert "_try_inspect_model_cls" in get_self_attributes(methods.inspect_model_cls)
