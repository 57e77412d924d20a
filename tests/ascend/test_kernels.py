"""Values from the NPU's tiles and grids: on an NPU, or else in Triton's interpreter."""

import functools
import logging
from types import SimpleNamespace

import pytest
import torch

from tests.ascend.machine import HAS_NPU, OP_NAMES, find_failures, samples
from tests.ops.support import DTYPES, assert_kernel_matches, build_arguments
from vllm_weft.compat.torch_library import tree_leaves
from vllm_weft.log import logger
from vllm_weft.ops import OPS, backend_registry
from vllm_weft.ops.backends.ascend import implementations, tiling, vendor
from vllm_weft.ops.backends.triton.launch import INTERPRETED, Kernel
from vllm_weft.ops.compare import assert_close, assert_matches_reference
from vllm_weft.ops.samples import Inputs

pytestmark = pytest.mark.skipif(not (HAS_NPU or INTERPRETED), reason="nothing runs the kernels")
needs_npu = pytest.mark.skipif(not HAS_NPU, reason="needs an NPU")
DEVICE = "npu" if HAS_NPU else "cpu"
NORM, ROTARY = OPS["add_rms_norm_"], OPS["mrope"]


def get_kernels(op):
    return backend_registry.load_kernels("ascend", op.file)


def build_sample(op, name, num_tokens):
    return op.samples[name](Inputs(num_tokens, torch.float32, DEVICE))


@pytest.mark.parametrize("dtype", DTYPES if HAS_NPU else DTYPES[:1], ids=str)
@pytest.mark.parametrize("name", OP_NAMES)
def test_the_triton_kernel_matches_the_reference(name, dtype):
    for num_tokens in (1, 7, 300) if HAS_NPU else (3,):
        for args in samples(OPS[name], dtype, num_tokens, DEVICE):
            assert_kernel_matches(OPS[name], get_kernels(OPS[name]), args)


@needs_npu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OP_NAMES)
def test_every_implementation_passes_its_check(name, dtype):
    op = OPS[name]
    for args in samples(op, dtype, 7, DEVICE):
        kernel, _ = op.make_implementations(get_kernels(op))
        for label, run, supports_args in implementations.list_candidates(op, kernel):
            if supports_args is None or supports_args(*args):
                assert not find_failures(op, run, args), label
        reference_args = [x.cpu() if isinstance(x, torch.Tensor) else x for x in args]
        results = (
            tree_leaves(outputs)
            for outputs in ((op(*args), args), (op.reference(*reference_args), reference_args))
        )
        for actual, expected in zip(*results, strict=True):
            if isinstance(expected, torch.Tensor):
                assert_close(actual.cpu(), expected)


@pytest.mark.parametrize(
    ("op", "name"), [(NORM, "heads"), (ROTARY, "partial sections"), (OPS["rotated"], "partial")]
)
def test_large_grid_is_split_across_launches(op, name, monkeypatch):
    grids, launch = [], Kernel.__call__
    monkeypatch.setattr(tiling, "MAX_PROGRAMS", 7)
    monkeypatch.setattr(
        Kernel, "__call__", lambda self, n, *a, **k: (grids.append(n), launch(self, n, *a, **k))
    )

    assert_matches_reference(op, get_kernels(op), build_sample(op, name, 70))
    assert len(grids) > 2
    assert max(grids) <= 7


@pytest.fixture
def log(monkeypatch):
    """The logged warnings."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(logger, "level", logging.WARNING)
    monkeypatch.setattr(implementations, "_is_capturing", bool)
    return lines


def wrap_for_npu(op, kernels):
    """The op with new NPU implementations, in the form that `assert_matches_reference` takes."""
    candidates = backend_registry.customize_implementations(
        "npu", op, op.make_implementations(kernels)
    )

    def run_with(kernels, *args):
        if kernels is None:
            return op.reference(*args)
        return op.select_implementation(candidates, args).run(*args)

    return SimpleNamespace(mutated_indices=op.mutated_indices, run_with=run_with), kernels


def count_launches(op, function):
    calls = []
    launch = getattr(get_kernels(op), function)
    return calls, SimpleNamespace(**{function: lambda *args: (calls.append(1), launch(*args))})


@pytest.mark.parametrize(
    ("op", "function", "name", "other"),
    [
        (NORM, "rms_norm", "column slice", "heads"),
        (ROTARY, "rotate", "partial sections", "interleaved sections"),
    ],
)
def test_check_runs_once_per_signature(op, function, name, other, log):
    calls, kernels = count_launches(op, function)
    counts, op_and_kernels = [], wrap_for_npu(op, kernels)
    for sample_name, num_tokens in ((name, 2), (name, 5), (other, 2)):
        args = build_sample(op, sample_name, num_tokens)
        random_state = torch.get_rng_state()
        assert_matches_reference(*op_and_kernels, args)
        assert torch.equal(torch.get_rng_state(), random_state)
        counts.append(len(calls))

    assert (counts, log) == ([3, 4, 7], [])


def _raise_compile_error(*args):
    raise RuntimeError("\n-----\nloc(1): error: ub overflow\nmore")


def _ignore_gamma(y, rstd, total, x, residual, gamma, beta, epsilon):
    get_kernels(NORM).rms_norm(y, rstd, total, x, residual, None, beta, epsilon)


def _skip_last_row(*args):
    rows = slice(max(len(args[0]) - 1, 1))
    get_kernels(NORM).rms_norm(*(x if x is None else x[rows] for x in args[:5]), *args[5:])


def _write_out_of_bounds(y, *args):
    get_kernels(NORM).rms_norm(y, *args)
    y.as_strided((1,), (1,), y.storage_offset() + y.shape[1]).zero_()


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (
            _raise_compile_error,
            "does not compile or run (RuntimeError: loc(1): error: ub overflow)",
        ),
        (_ignore_gamma, "differs from the reference"),
        (_skip_last_row, "differs from the reference"),
        (_write_out_of_bounds, "differs from the reference"),
    ],
)
def test_failing_kernel_falls_back_with_one_warning(kernel, cause, log):
    op_and_kernels = wrap_for_npu(NORM, SimpleNamespace(rms_norm=kernel))
    for name in ("odd width", "odd width", "fp32 weight"):
        assert_matches_reference(*op_and_kernels, build_sample(NORM, name, 4))

    (line,) = log
    assert f"the Triton kernel for add_rms_norm_ failed on {DEVICE}" in line and cause in line
    assert line.endswith("using PyTorch's own ops instead.")
    assert "\n" not in line


def test_failing_vendor_op_falls_back_to_the_triton_kernel(log, monkeypatch):
    op = OPS["rms_norm"]
    monkeypatch.setitem(vendor.OPS, op.name, vendor.OPS[op.name]._replace(run=lambda x, *_: x * 1))

    assert_matches_reference(*wrap_for_npu(op, get_kernels(op)), build_sample(op, "odd width", 2))
    (line,) = log
    assert "torch-npu's op for rms_norm failed" in line
    assert line.endswith("using the Triton kernel instead.")


def test_graph_capture_skips_an_untested_kernel(log, monkeypatch):
    calls, kernels = count_launches(NORM, "rms_norm")
    call = functools.partial(assert_matches_reference, *wrap_for_npu(NORM, kernels))
    for is_capturing, total in ((True, 0), (False, 3), (True, 4)):
        monkeypatch.setattr(implementations, "_is_capturing", is_capturing.__bool__)
        call(build_sample(NORM, "odd width", 2))
        assert len(calls) == total


@pytest.mark.parametrize("is_capturing", [False] if HAS_NPU else [False, True])
@pytest.mark.parametrize("position", [-1, 4096])
@pytest.mark.parametrize("name", ["rotated", "rotary_embedding", "mrope"])
def test_position_outside_the_cache_is_an_error(name, position, is_capturing, log, monkeypatch):
    """With a kernel that, as on an NPU, reports nothing itself."""
    op, arguments = OPS[name], build_arguments(OPS[name], device=DEVICE)
    monkeypatch.setattr(vendor, "OPS", {})
    monkeypatch.setattr(implementations, "find_failure", lambda *_: None)
    npu_op, kernels = wrap_for_npu(op, SimpleNamespace(rotate=lambda *_: None))
    npu_op.run_with(kernels, *arguments.values())
    monkeypatch.setattr(implementations, "_is_capturing", is_capturing.__bool__)
    arguments["positions"][..., -1] = position
    message = "out of range" if is_capturing else f"position {position} is outside"
    with pytest.raises(IndexError, match=message):
        npu_op.run_with(kernels, *arguments.values())
