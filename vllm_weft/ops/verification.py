"""Checks a kernel on the user's device, against its reference and the code that it replaces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_weft.compat.torch_library import tree_leaves
from vllm_weft.ops.compare import TOLERANCES

# An element may differ by this many times the tolerance of its tensor as a whole.
_ELEMENT_FACTOR = 4


@dataclass(frozen=True)
class Case:
    """One input of a kernel. Each function returns the same outputs, in buffers of its own.

    `run_kernel` and `run_baseline` take a call index below `num_calls`, by which they rotate
    through the layers' weights. `run_reference` computes call 0.
    """

    run_kernel: Callable[[int], Any]
    run_reference: Callable[[], Any]
    # The code that the kernel replaces, if there is any.
    run_baseline: Callable[[int], Any] | None = None
    num_calls: int = 1
    # Whether the calls replay from a CUDA graph in an engine.
    is_captured: bool = False
    # The relative error that a lossy kernel may have, if that is more than rounding gives.
    tolerance: float = 0.0


def find_failure(case: Case, baseline_outputs: Any = None) -> str | None:
    """How the kernel fails on `case`, or None. `baseline_outputs` are those of call 0."""
    expected = _get_tensors(case.run_reference())
    try:
        outputs = _get_tensors(case.run_kernel(0))
        if [(x.shape, x.dtype) for x in outputs] != [(x.shape, x.dtype) for x in expected]:
            return "its outputs differ from the reference's in shape or dtype"
        actual = [x.to(other.device) for x, other in zip(outputs, expected, strict=True)]
        # An fp32 output may be computed from 16-bit intermediates.
        minimum = max(
            (TOLERANCES[x.dtype] for x in expected if x.itemsize == 2 and x.is_floating_point()),
            default=0.0,
        )
        tolerances = [max(TOLERANCES.get(x.dtype, 0.0), minimum, case.tolerance) for x in expected]
        for x, other, tolerance in zip(actual, expected, tolerances, strict=True):
            if not (error := _compute_error(x, other)) <= tolerance:
                return f"it differs from the reference by {error:.1%}"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it does not compile or run ({summarize_error(error)})"
    for x, other, tolerance in zip(
        actual, _get_tensors(baseline_outputs), tolerances, strict=False
    ):
        if not (difference := _compute_median_error(x, other.reshape(x.shape))) <= 2 * tolerance:
            return f"it differs from vLLM's kernel by {difference:.1%}"
    return None


def _get_tensors(outputs: Any) -> list[Tensor]:
    return [x for x in tree_leaves(outputs) if x is not None and x.numel()]


def _subtract(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """The magnitudes of the difference and of `expected`, where that is finite."""
    # Below the smallest normal number, rounding errors are absolute.
    floor = torch.finfo(expected.dtype).tiny if expected.is_floating_point() else 1.0
    actual, expected = actual.float(), expected.float()
    is_finite = expected.isfinite()
    difference = (actual - expected).abs().where(is_finite, 0)
    return difference, expected.abs().where(is_finite, 0) + max(floor, 1e-18)


def _compute_error(actual: Tensor, expected: Tensor) -> float:
    """The relative error of the whole tensor, or of its worst element if that weighs more."""
    difference, magnitude = _subtract(actual, expected)
    rms = magnitude.square().mean().sqrt()
    total = difference.square().mean().sqrt() / rms
    return torch.maximum(total, (difference / (magnitude + rms)).max() / _ELEMENT_FACTOR).item()


def _compute_median_error(actual: Tensor, expected: Tensor) -> float:
    """Over the rows, since rounding may route a few tokens to other experts."""
    difference, magnitude = (x.reshape(len(x), -1).norm(dim=1) for x in _subtract(actual, expected))
    return (difference / magnitude).median().item()


def summarize_error(error: BaseException) -> str:
    """One line of a message that may be a compiler's whole log."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    error_lines = (line for line in lines if line.startswith("[ERROR] ") or " error: " in line)
    return f"{type(error).__name__}: {next(error_lines, lines[0])[:200]}"
