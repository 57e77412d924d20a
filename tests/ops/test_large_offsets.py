"""Offsets past 2^31 elements, along each dimension of each tensor argument of each op."""

import copy
import mmap

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.ops.support import build_arguments, find_smallest_samples, implementations, run_kernel
from vllm_weft.ops.compare import assert_close

MAP_NORESERVE = 0x4000
MAX_GPU_BYTES = 9 << 30


def spread_dimension(tensor, dim):
    """A copy whose last index along `dim` is past 2^31 elements; None if a GPU lacks the memory."""
    # On a CPU half of the indices are, so a table that is read in part is covered too.
    span = 2**31 if tensor.is_cuda else 2**32
    size, inner = tensor.shape[dim], tensor.select(dim, 0).contiguous()
    stride = min(span // (size - 1) // 16 * 16 + 16, 2**31 - 16)
    numel = (size - 1) * stride + inner.numel()
    if not tensor.is_cuda:  # Untouched pages take no memory.
        pages = mmap.mmap(-1, numel * tensor.itemsize, mmap.MAP_PRIVATE | MAP_NORESERVE)
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        buffer = torch.frombuffer(pages, dtype=tensor.dtype)
    elif numel * tensor.itemsize <= MAX_GPU_BYTES:
        torch.cuda.empty_cache()
        buffer = tensor.new_empty(numel)
    else:
        return None
    strides = (*inner.stride()[:dim], stride, *inner.stride()[dim:])
    return buffer.as_strided(tensor.shape, strides).copy_(tensor)


def compare_with_large_stride(op, kernels, arguments, name, dim):
    """Return whether a kernel takes the layout, and if so assert that it matches the reference."""
    actual, expected = copy.deepcopy(arguments), copy.deepcopy(arguments)
    actual[name] = spread_dimension(arguments[name], dim)
    if actual[name] is None or op.check(*actual.values()):
        return False
    results = (
        (run_kernel(op, kernels, *actual.values()), [actual[name] for name in op.mutates]),
        (op.reference(*expected.values()), [expected[name] for name in op.mutates]),
    )
    for actual_tensor, expected_tensor in zip(*map(tree_leaves, results), strict=True):
        if expected_tensor is not None:
            assert_close(actual_tensor, expected_tensor)
    return True


def compare_each_dimension(op, kernels, arguments, name):
    """Return the number of layouts compared. Two rows would need a stride of 2^31."""
    dims = [dim for dim, size in enumerate(arguments[name].shape[:-1]) if size > 2]
    return sum(compare_with_large_stride(op, kernels, arguments, name, dim) for dim in dims)


@pytest.mark.parametrize(("op", "kernels", "device"), implementations())
def test_each_argument(op, kernels, device):
    layout_count = 0
    for name, sample_name in find_smallest_samples(op).items():
        arguments = build_arguments(op, sample_name, device, dtype=torch.bfloat16)
        layout_count += compare_each_dimension(op, kernels, arguments, name)
    assert layout_count


@pytest.mark.parametrize(
    ("op", "kernels", "device", "sample_name", "name"),
    [
        pytest.param(*implementation.values, sample_name, name, id=f"{implementation.id}-{name}")
        for op_name, sample_name, name in (
            ("experts", "2 of 24", "x"),
            ("norm_linear", "gelu, bias", "x"),
            ("norm_linear", "gelu, bias", "weight"),
            ("add_rms_norm_", "heads", "x"),
        )
        for implementation in implementations(op_name)
    ],
)
def test_kernels_that_the_smallest_samples_miss(
    op, kernels, device, sample_name, name, monkeypatch
):
    """Experts by token, the tensor-core projection, and the norm of a 3-D input."""
    monkeypatch.setattr("vllm_weft.ops.backends.triton.tiling.MAX_GEMV_BYTES", 0)
    arguments = build_arguments(op, sample_name, device, dtype=torch.bfloat16)
    assert compare_each_dimension(op, kernels, arguments, name)
