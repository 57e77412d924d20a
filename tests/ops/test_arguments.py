"""Devices, layouts, aliasing and version counters, generated from each op's schema and samples."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch

from tests.conftest import HAS_GPU
from tests.ops.support import (
    assert_kernel_matches,
    build_arguments,
    find_smallest_samples,
    get_tensors,
    implementations,
    run_kernel,
)
from vllm_weft.ops import OPS
from vllm_weft.ops.compare import assert_matches_reference

DEVICES = ["cpu", "cuda"] if HAS_GPU else ["cpu"]
MUTATING_NAMES = [name for name, op in OPS.items() if op.mutates]
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
each_implementation = pytest.mark.parametrize(("op", "kernels", "device"), implementations())
each_mutating_implementation = pytest.mark.parametrize(
    ("op", "kernels", "device"), implementations(*MUTATING_NAMES)
)


def iterate_arguments(op, device, names=None, num_tokens=3):
    """Each tensor argument's name, with new arguments in which it is present."""
    for name, sample_name in find_smallest_samples(op).items():
        if names is None or name in names:
            yield name, build_arguments(op, sample_name, device, num_tokens)


def assert_dispatch_matches(op, arguments):
    """Through `torch.ops.weft`, which on a CPU enters the C++ fast path."""
    dispatched = SimpleNamespace(
        mutated_indices=op.mutated_indices,
        run_with=lambda kernels, *args: (kernels or op.reference)(*args),
    )
    assert_matches_reference(dispatched, op, tuple(copy.deepcopy(arguments).values()))


def assert_matches_on_both_paths(op, kernels, device, arguments, expect_launch):
    if kernels is op.kernels(device):
        assert_dispatch_matches(op, arguments)
    assert_kernel_matches(op, kernels, tuple(arguments.values()), expect_launch)


@pytest.mark.parametrize(
    "op", [op for op in OPS.values() if len(op.tensor_indices) > 1], ids=lambda op: op.name
)
@pytest.mark.parametrize(
    ("device", "other_device"), [("cpu", "meta"), *itertools.permutations(DEVICES, 2)]
)
def test_argument_on_another_device(op, device, other_device):
    for name, arguments in iterate_arguments(op, device):
        arguments[name] = arguments[name].to(other_device)
        for call in (op, op.check):
            with pytest.raises(ValueError, match=f"{name} is on {other_device}"):
                call(*arguments.values())


@each_op
@pytest.mark.parametrize("device", DEVICES)
def test_argument_without_dimensions(op, device):
    for name, arguments in iterate_arguments(op, device):
        if not name.endswith("_scale"):  # An FP8 cache's scale may be a scalar.
            arguments[name] = arguments[name].flatten()[0]
            with pytest.raises(ValueError, match=r"shape|dimension|expected|must"):
                op(*arguments.values())


@each_implementation
def test_fp64_runs_the_reference(op, kernels, device):
    for sample_name in set(find_smallest_samples(op).values()):
        arguments = build_arguments(op, sample_name, device, dtype=torch.float64)
        if op.name == "experts":
            arguments["topk_weights"] = arguments["topk_weights"].double()
        # No argument of this op has the model's dtype.
        expect_launch = op.name == "requantize_int8_sum"
        assert_matches_on_both_paths(op, kernels, device, arguments, expect_launch)


@each_implementation
def test_strided_last_dimension(op, kernels, device):
    for name, arguments in iterate_arguments(op, device):
        tensor = arguments[name]
        if tensor.shape[-1] > 1:
            arguments[name] = tensor.new_zeros(*tensor.shape, 2)[..., 0].copy_(tensor)
            # Only the rotary ops' positions may have any strides.
            expect_launch = name == "positions" and "cos_sin_cache" in arguments
            assert_matches_on_both_paths(op, kernels, device, arguments, expect_launch)


@each_mutating_implementation
def test_expanded_output_is_an_error(op, kernels, device):
    for name, arguments in iterate_arguments(op, device, op.mutates):
        tensor = arguments[name]
        for dim in (dim for dim, size in enumerate(tensor.shape) if size > 1):
            arguments[name] = tensor.narrow(dim, 0, 1).expand_as(tensor)
            for call in (op, lambda *args: op.run_with(kernels, *args)):
                with pytest.raises(ValueError, match=f"{name} is written in place"):
                    call(*arguments.values())


@each_mutating_implementation
def test_output_with_overlapping_rows_runs_the_reference(op, kernels, device):
    for name, arguments in iterate_arguments(op, device, op.mutates):
        tensor = arguments[name].contiguous()
        arguments[name] = tensor.as_strided(tensor.shape, (1, *tensor.stride()[1:]))
        assert op.check(*arguments.values()) == f"elements of {name} may overlap"


@each_mutating_implementation
@pytest.mark.parametrize("offset", [0, 16])
def test_output_that_overlaps_another_argument(op, kernels, device, offset):
    pair_count = 0
    for name, arguments in iterate_arguments(op, device, op.mutates):
        for other_name, other in get_tensors(arguments).items():
            output = arguments[name]
            if other_name == name or other.dtype != output.dtype or other.numel() <= offset:
                continue
            buffer = output.new_empty(max(output.numel() + offset, other.numel())).normal_()
            views = {
                name: buffer[offset : offset + output.numel()].view(output.shape),
                other_name: buffer[: other.numel()].view(other.shape),
            }
            may_alias = not offset and op.may_alias.get(name) == other_name
            assert_matches_on_both_paths(op, kernels, device, arguments | views, may_alias)
            pair_count += 1
    assert pair_count or op.name == "keep_likeliest"


@each_mutating_implementation
def test_disjoint_views_of_one_buffer_reach_the_kernel(op, kernels, device, monkeypatch):
    """As the query, key and value of a QKV buffer do, in inference mode."""
    with torch.inference_mode():
        _, arguments = next(iterate_arguments(op, device, op.mutates, num_tokens=5))
        rows = {
            name: tensor
            for name, tensor in get_tensors(arguments).items()
            if tensor.is_floating_point() and tensor.dim() in (2, 3) and len(tensor) == 5
        }
        buffer = torch.cat([tensor.flatten(1) for tensor in rows.values()], 1)
        views = buffer.split([tensor[0].numel() for tensor in rows.values()], 1)
        for (name, tensor), view in zip(rows.items(), views, strict=True):
            arguments[name] = view.view(tensor.shape)
        assert_kernel_matches(op, kernels, tuple(arguments.values()))
        if device == "cpu" and kernels is op.kernels(device):
            monkeypatch.setattr(op, "check", None)  # The C++ fast path does not call it.
            assert_dispatch_matches(op, arguments)


@each_mutating_implementation
def test_version_counters(op, kernels, device):
    for sample_name in {find_smallest_samples(op)[name] for name in op.mutates}:
        for call in (op, lambda *args: run_kernel(op, kernels, *args)):
            arguments = build_arguments(op, sample_name, device, num_tokens=2)
            # Views of one buffer would share a counter.
            tensors = {name: tensor.clone() for name, tensor in get_tensors(arguments).items()}
            call(*(arguments | tensors).values())
            changed = {name for name, tensor in tensors.items() if tensor._version}
            assert changed == set(op.mutates) & set(tensors)


@pytest.mark.parametrize("device", DEVICES)
def test_mutating_a_tensor_saved_for_backward(device):
    x, weight = torch.randn(2, 8, device=device), torch.ones(8, device=device, requires_grad=True)
    loss = (x * weight).sum()
    OPS["add_rms_norm_"](x, torch.ones_like(x), None, 1e-6)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
