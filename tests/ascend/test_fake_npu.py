"""Every NPU op, traced on fake `npu` tensors against the real torch-npu's schemas and metas."""

from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.ascend.machine import HAS_NPU, OP_NAMES, find_failures, needs_packages, samples
from vllm_weft.ops import OPS
from vllm_weft.ops.backends.ascend import vendor

pytestmark = needs_packages
TORCH_NPU_OPS = {
    "rms_norm": "npu::npu_rms_norm",
    "npu_add_rms_norm_bias": "npu::npu_add_rms_norm",
    "rotated": "npu::npu_mrope",
}


def _contiguous(x):
    """torch-npu's own asks CANN for the device, even of a fake tensor."""
    return (
        x if x.is_contiguous() else torch.ops.aten.clone(x, memory_format=torch.contiguous_format)
    )


def trace_on_fake_npu(function, args):
    """The ops that a call on fake NPU tensors reaches, and its results' shapes and layouts."""
    with FakeTensorMode(), mock.patch.object(torch.Tensor, "contiguous", _contiguous):
        args = tree_map_only(
            torch.Tensor,
            lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="npu:0"),
            args,
        )
        graph = make_fx(lambda *each: function(*each))(*args).graph
        results = [x for x in tree_leaves(function(*args)) if x is not None]
    names = {node.target._schema.name for node in graph.nodes if hasattr(node.target, "_schema")}
    assert all(x.device.type == "npu" for x in results)
    return names, [(x.shape, x.dtype, x.stride()) for x in results]


def test_exactly_these_ops_have_npu_kernels():
    assert {name for name, op in OPS.items() if op.get_backend("npu") == "ascend"} == set(OP_NAMES)
    for name in OP_NAMES:
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"weft::{name}", "PrivateUse1")


@pytest.mark.parametrize("name", OP_NAMES)
def test_op_traces_as_one_node(name):
    op = OPS[name]
    for args in samples(op, torch.bfloat16):
        expected = [x for x in tree_leaves(op.reference(*args)) if x is not None]
        layouts = [(x.shape, x.dtype, x.stride()) for x in expected]
        assert trace_on_fake_npu(op, args) == ({f"weft::{name}"}, layouts)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", vendor.OPS)
def test_vendor_op_matches_the_fake_outputs(name, dtype):
    op, vendor_op = OPS[name], vendor.OPS[name]
    supported = [args for args in samples(op, dtype) if vendor_op.supports_args(*args)]
    assert len(supported) >= 4
    for args in supported:
        names, results = trace_on_fake_npu(vendor_op.run, args)
        assert TORCH_NPU_OPS[name] in names
        assert results == trace_on_fake_npu(op, args)[1]


def test_add_norm_matches_vllm_ascend_signature_and_shapes():
    import vllm_ascend.vllm_ascend_C  # noqa: F401

    op, vendor_op = OPS["npu_add_rms_norm_bias"], torch.ops._C_ascend.npu_add_rms_norm_bias.default
    signatures = (op_variant._schema.arguments for op_variant in (op.overload, vendor_op))
    first, second = ([(a.name, a.default_value) for a in signature] for signature in signatures)
    assert first == second
    x = torch.empty(5, 64, dtype=torch.bfloat16)
    assert (
        trace_on_fake_npu(op, (x, x, x[0], x[0]))[1]
        == trace_on_fake_npu(vendor_op, (x, x, x[0], x[0]))[1]
    )


@pytest.mark.skipif(HAS_NPU, reason="here the real ops run")
@pytest.mark.parametrize("name", vendor.OPS)
def test_vendor_op_receives_the_correct_arguments(name):
    from tests.ascend import stand_ins

    stand_ins.install_npu_ops()
    op, vendor_op = OPS[name], vendor.OPS[name]
    for args in samples(op, torch.float32):
        if vendor_op.supports_args(*args):
            assert not find_failures(op, vendor_op.run, args)
