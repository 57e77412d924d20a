import operator

import torch
from torch import fx
from torch._library.fake_class_registry import FakeScriptObject
from torch._subclasses import FakeTensorMode

from vllm_weft.compat import fx_values


def test_storage_id_is_shared_only_by_views_of_a_fake_tensor():
    with FakeTensorMode():
        base = torch.empty(4, 4)
        tensors = base, base[1:], base.clone()
    base_id, view_id, clone_id = map(fx_values.get_storage_id, tensors)

    assert base_id == view_id != clone_id


def test_is_erased_follows_erase_node():
    graph = fx.Graph()
    node = graph.call_function(operator.neg, (graph.placeholder("x"),))
    assert not fx_values.is_erased(node)

    graph.erase_node(node)

    assert fx_values.is_erased(node)


def test_is_data_access_matches_the_node_that_dynamo_emits():
    matches = []

    def backend(module, inputs):
        matches.extend(map(fx_values.is_data_access, module.graph.nodes))
        return module.forward

    torch.compile(lambda x: x.data + 1, backend=backend, fullgraph=True)(torch.ones(2))

    assert matches == [False, True, False, False]


def test_unwrap_script_object_returns_the_real_object():
    real_object = ["layer"]
    fake_object = FakeScriptObject(None, "name", real_object)

    assert fx_values.unwrap_script_object(fake_object) == real_object
    assert fx_values.unwrap_script_object(3) == 3


def test_contiguity_check_distinguishes_a_transpose():
    x = torch.ones(2, 3)

    assert fx_values.is_contiguous_or_false(x) and not fx_values.is_contiguous_or_false(x.t())


def test_tree_functions_treat_none_as_a_leaf():
    assert fx_values.tree_leaves({"a": [1, None], "b": (2,)}) == [1, None, 2]
    assert fx_values.tree_map(str, {"a": [1, None]}) == {"a": ["1", "None"]}
