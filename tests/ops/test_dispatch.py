"""The order of an op's implementations, and `Op.bind`."""

import copy

import pytest
import torch

from tests.ops.support import LaunchCounter, build_arguments, implementations
from vllm_weft.ops import OPS
from vllm_weft.ops.compare import assert_close
from vllm_weft.ops.implementation import Implementation

ADD_NORM = OPS["add_rms_norm_"]


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (torch.ones(1, 8), "one token"),
        (torch.ones(2, 8), "any token count"),
        (torch.ones(1, 8, dtype=torch.float64), "reference"),
    ],
)
def test_first_supported_implementation_is_selected(x, expected):
    op = OPS["rms_norm"]
    candidates = [
        Implementation("one token", op.reference, lambda x, *_: len(x) == 1),
        Implementation("any token count", op.reference),
        *op.make_implementations(None),
    ]
    assert op.select_implementation(candidates, (x, None, 1e-6)).name == expected


@pytest.mark.parametrize(("op", "kernels", "device"), implementations("npu_add_rms_norm_bias"))
def test_bound_op_launches_without_checks(op, kernels, device, monkeypatch):
    counter = LaunchCounter(kernels)
    monkeypatch.setattr(op, "kernels", lambda device_type: counter)
    x, gamma = torch.randn(3, 64, device=device), torch.randn(64, device=device)
    run = op.bind(x[:1], x[:1], gamma)
    assert counter.launch_count == 0

    monkeypatch.setattr(op, "check", None)
    for actual, expected in zip(run(x, x, gamma), op.reference(x, x, gamma), strict=True):
        assert_close(actual, expected)
    assert counter.launch_count == 1


def test_bind_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="gamma has shape"):
        OPS["rms_norm"].bind(torch.ones(2, 8), torch.ones(7), 1e-6)


@pytest.mark.parametrize("sample_name", ["odd width", "every other column"])
def test_bound_op_mutates_its_arguments(sample_name):
    """No kernel supports the second sample, so the reference is bound."""
    args = tuple(build_arguments(ADD_NORM, sample_name).values())
    reference_args, versions = copy.deepcopy(args), [x._version for x in args[:2]]
    ADD_NORM.bind(*args)(*args)
    ADD_NORM.reference(*reference_args)
    for actual, expected, version in zip(args, reference_args, versions, strict=False):
        assert_close(actual, expected)
        assert actual._version > version
