import operator

import torch

from vllm_weft.compat import fx_ops

aten = torch.ops.aten


def test_operator_classes_are_the_types_of_graph_targets():
    assert isinstance(aten.add.Tensor, fx_ops.OpOverload)
    assert isinstance(aten.add, fx_ops.OpOverloadPacket)
    assert isinstance(torch.ops.higher_order.cond, fx_ops.HigherOrderOperator)


def test_schema_has_names_defaults_and_mutations():
    schema = fx_ops.get_schema(aten.add_.Tensor)
    mutated, other, alpha = schema.arguments

    assert (schema.name, schema.overload_name, schema.is_mutable) == ("aten::add_", "Tensor", True)
    assert mutated.alias_info.is_write and other.alias_info is None
    assert (alpha.name, alpha.default_value, alpha.kwarg_only) == ("alpha", 1, True)


def test_overload_schemas_cover_every_overload():
    names = [schema.overload_name or "default" for schema in fx_ops.get_overload_schemas(aten.add)]

    assert sorted(names) == sorted(aten.add.overloads())


def test_op_name_has_no_overload_and_is_empty_for_other_targets():
    targets = aten.add.Tensor, aten.add, operator.add, "add", torch.ops.higher_order.cond

    assert list(map(fx_ops.get_op_name, targets)) == ["aten::add", "aten::add", "", "", ""]
