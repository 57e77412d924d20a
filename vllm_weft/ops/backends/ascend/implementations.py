"""The implementations of an op on an NPU.

No kernel has run on a real NPU, and a program may call an op with no model to calibrate. So each
implementation must pass calibration's check on a call's layout before it runs that call.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_weft.log import logger
from vllm_weft.ops.backends.ascend import synthetic_inputs, vendor
from vllm_weft.ops.checks import INDEX_DTYPES
from vllm_weft.ops.implementation import Implementation
from vllm_weft.ops.registry import Op
from vllm_weft.ops.verification import find_failure


def list_candidates(op: Op, kernel: Implementation) -> list[Implementation]:
    """torch-npu's op, if there is one, and then the backend's kernel."""
    triton_kernel = kernel._replace(name="the Triton kernel")
    return [vendor.OPS[op.name], triton_kernel] if op.name in vendor.OPS else [triton_kernel]


def build_implementations(op: Op, defaults: Sequence[Implementation]) -> list[Implementation]:
    """`defaults` is the result of `op.make_implementations`."""
    *kernels, reference = defaults
    implementations = [reference._replace(name="PyTorch's own ops")]
    for candidate in reversed(list_candidates(op, *kernels) if kernels else []):
        supports_args = _FirstCallCheck(op, candidate, fallbacks=tuple(implementations))
        implementations.insert(0, candidate._replace(supports_args=supports_args))
    if "cos_sin_cache" not in op.tensor_indices:
        return implementations
    return [
        implementation._replace(run=functools.partial(_run_rotary, op, implementation.run))
        for implementation in implementations
    ]


class _FirstCallCheck:
    """Whether `candidate` supports the arguments, and passes the check for their signature."""

    def __init__(self, op: Op, candidate: Implementation, fallbacks: Sequence[Implementation]):
        self._op, self._candidate, self._fallbacks = op, candidate, fallbacks
        self._results: dict[Hashable, bool] = {}
        self._has_warned = False

    def __call__(self, *args: Any) -> bool:
        _, run, supports_args = self._candidate
        if not args[0].numel() or (supports_args and not supports_args(*args)):
            return False
        key = device, signature = args[0].device, synthetic_inputs.get_signature(self._op, args)
        if key not in self._results:
            # The check synchronizes, which a graph capture forbids. vLLM warms up before one.
            if _is_capturing():
                return False
            cases = synthetic_inputs.create_cases(self._op, run, signature, device)
            failure = next(filter(None, map(find_failure, cases)), None)
            self._results[key] = failure is None
            if failure and not self._has_warned:
                self._warn(failure, args)
        return self._results[key]

    def _warn(self, failure: str, args: Sequence[Any]) -> None:
        self._has_warned = True
        fallback = self._op.select_implementation(self._fallbacks, args)
        x = args[1] if args[0].dtype in INDEX_DTYPES else args[0]
        logger.warning(
            "vllm-weft: %s for %s failed on %s, with %s rows of shape %s: %s; using %s instead.",
            *(self._candidate.name, self._op.name),
            *(x.device, x.dtype, list(x.shape[1:]), failure, fallback.name),
        )


def _run_rotary(op: Op, run: Callable[..., Any], *args: Any) -> Any:
    _check_positions(args[op.tensor_indices["positions"]], args[op.tensor_indices["cos_sin_cache"]])
    return run(*args)


def _check_positions(positions: Tensor, cos_sin_cache: Tensor) -> None:
    """The NPU's kernels have no assertions, and torch-npu runs `_assert_async` on the host."""
    if _is_capturing():
        # A graph cannot synchronize, so it records the reference's lookup for its bounds check.
        cos_sin_cache.index_select(0, positions.flatten())
    elif positions.numel():
        on_host, num_rows = positions.cpu(), cos_sin_cache.shape[0]
        for position in map(int, on_host.aminmax()):
            if not 0 <= position < num_rows:
                raise IndexError(
                    f"position {position} is outside cos_sin_cache, which has {num_rows} rows"
                )


def _is_capturing() -> bool:
    return bool(torch.npu.is_current_stream_capturing())  # type: ignore[attr-defined]
