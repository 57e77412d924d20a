"""Runs an op on a backend and on its reference, and compares the results and arguments."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_weft.compat.torch_library import tree_leaves
from vllm_weft.ops.registry import Op

# Four rounding errors, relative to the value or to the tensor's RMS, since rotations and dot
# products cancel. fp32 has a larger tolerance, for sums in a different order.
TOLERANCES = {
    torch.bfloat16: 4 * 2.0**-8,
    torch.float16: 4 * 2.0**-11,
    torch.float32: 2e-5,
    torch.float64: 2e-5,  # The references compute in fp32.
    torch.float8_e4m3fn: 2.0**-3,  # One ULP: a value on a boundary may round either way.
}


def assert_close(actual: Tensor, expected: Tensor) -> None:
    if actual.dtype != expected.dtype or not (expected.is_floating_point() and expected.numel()):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        return
    rtol = TOLERANCES[expected.dtype]
    rms = expected.float().nan_to_num(0, 0, 0).square().mean().sqrt().item()
    atol = rms * min(rtol, TOLERANCES[torch.bfloat16])
    torch.testing.assert_close(actual.float(), expected.float(), rtol=rtol, atol=atol)


def _get_storage_bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage()).view(torch.uint8)


def assert_matches_reference(op: Op, kernels: Any, args: Sequence[Any]) -> None:
    """The results match, and so do the full storages of the arguments."""
    reference_args = copy.deepcopy(args)
    actual, expected = op.run_with(kernels, *args), op.run_with(None, *reference_args)
    for actual_tensor, expected_tensor in zip(
        tree_leaves(actual), tree_leaves(expected), strict=True
    ):
        if expected_tensor is not None:
            assert_close(actual_tensor, expected_tensor)
    for index in op.mutated_indices:
        if index < len(args) and args[index] is not None:
            assert_close(args[index], reference_args[index])
            args[index].copy_(reference_args[index])
    pairs = [pair for pair in zip(args, reference_args, strict=True) if isinstance(pair[0], Tensor)]
    if not all(torch.equal(*map(_get_storage_bytes, pair)) for pair in pairs):
        raise AssertionError("the kernel wrote outside its output tensors")
