import torch

from vllm_weft.compat.torch_library import OpOverload, get_schema_arguments, tree_leaves


def test_schema_arguments_have_names_types_and_defaults():
    overload = torch.ops.aten.layer_norm.default
    assert isinstance(overload, OpOverload)
    arguments = {argument.name: argument for argument in get_schema_arguments(overload)}
    assert list(arguments)[:3] == ["input", "normalized_shape", "weight"]
    assert str(arguments["input"].type) == "Tensor"
    assert str(arguments["weight"].type) == "Optional[Tensor]"
    assert arguments["eps"].default_value == 1e-5


def test_tree_leaves_keeps_none():
    assert tree_leaves((1, [None, (2,)])) == [1, None, 2]
