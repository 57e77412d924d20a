import torch

from tests.compilation.mutating_ops import mix_
from tests.support.graphs import RewrittenFunction
from vllm_weft.compat import fx_functionalization as functionalization

MIX = torch.ops.weft_test.mix_.default


@torch.library.custom_op("weft_test::negate_into", mutates_args=("out",), tags=[torch.Tag.out])
def negate_into(x: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    return torch.neg(x, out=out)


def mutate_two_views(x):
    y = x * 2
    mix_(y[:, :4], y.t()[4:8])
    return y


def trace_wrapper_kwargs(function, wrapper):
    is_v2 = wrapper is functionalization.auto_functionalized_v2
    with torch._inductor.config.patch(enable_auto_functionalized_v2=is_v2):
        traced = RewrittenFunction(lambda graph: None).trace(
            function, torch.ones(7, 12), dynamic=False
        )
    (node,) = traced.graph.find_nodes(op="call_function", target=wrapper)
    return dict(node.kwargs)


def test_v1_wrapper_takes_the_mutated_arguments_by_name():
    kwargs = trace_wrapper_kwargs(mutate_two_views, functionalization.auto_functionalized)

    assert functionalization.get_mutable_names(MIX) == ["a", "b"]
    assert list(kwargs) == ["a", "b", "scale"]
    assert not functionalization.is_out_variant_call(MIX, kwargs)


def test_v2_wrapper_encodes_views_of_a_shared_base():
    kwargs = trace_wrapper_kwargs(mutate_two_views, functionalization.auto_functionalized_v2)
    assert not functionalization.is_out_variant_call(MIX, kwargs)

    bases, views = functionalization.pop_view_arguments(MIX, kwargs)

    sliced, strided = views["a"], views["b"]
    assert (len(bases), kwargs) == (1, {"scale": 2.0})
    assert (sliced.base_index, sliced.dim, sliced.start, sliced.end) == (0, 1, 0, 4)
    assert not hasattr(sliced, "storage_offset")
    assert (*strided.size, *strided.stride, strided.storage_offset) == (4, 7, 1, 12, 4)


def test_v2_wrapper_passes_metadata_for_an_out_variant():
    kwargs = trace_wrapper_kwargs(
        lambda x: negate_into(x, out=torch.empty_like(x)), functionalization.auto_functionalized_v2
    )

    assert functionalization.is_out_variant_call(torch.ops.weft_test.negate_into.default, kwargs)
