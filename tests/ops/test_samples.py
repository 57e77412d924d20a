"""Every op's sample inputs, on every backend."""

import copy
import itertools

import pytest
import torch

from tests.conftest import DEVICE, HAS_GPU
from tests.ops.support import DTYPES, TRITON_KERNELS, assert_sample_matches, implementations
from tests.support.simulator import IS_SIMULATED
from vllm_weft.compat.torch_library import tree_leaves
from vllm_weft.ops import OPS
from vllm_weft.ops.compare import assert_matches_reference
from vllm_weft.ops.samples import Inputs

# Together these launch every Triton kernel.
COVERING_SAMPLES = [
    ("npu_add_rms_norm_bias", "bias"),
    ("add_rms_norm_fp8", "narrow, scales in powers of two"),
    ("attention_prologue", "FP8 cache"),
    ("attention_prologue", "interleaved sections"),
    ("decode_attention", "window"),
    ("norm_linear", "large, silu"),
    ("experts", "2 of 24"),
    ("route", "groups, bias"),
    ("requantize_int8_sum", "3 terms, odd width"),
]
CASES = [
    pytest.param(*implementation.values, name, id=f"{implementation.id}-{name}")
    for implementation in implementations()
    for name in implementation.values[0].samples
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("op", "kernels", "device", "sample"), CASES)
def test_matches_reference(op, kernels, device, sample, dtype):
    if device == "cuda":
        token_counts = 1, 2, 7, op.max_tokens or (17 if IS_SIMULATED else 300)
    else:  # The interpreter's time grows with the token count, and indexing ignores the dtype.
        token_counts = 1, {torch.bfloat16: op.max_tokens or 5, torch.float16: 5}.get(dtype, 3)
    for num_tokens in token_counts:
        assert_sample_matches(op, kernels, sample, Inputs(num_tokens, dtype, device))


@pytest.mark.gpu
@pytest.mark.gpu_ci
def test_every_kernel_runs_on_the_gpu_and_matches():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for (name, sample), num_tokens in itertools.product(COVERING_SAMPLES, (1, 7)):
            inputs = Inputs(num_tokens, torch.bfloat16, "cuda")
            assert_sample_matches(OPS[name], OPS[name].kernels("cuda"), sample, inputs)
    assert {event.name for event in trace.events()} >= TRITON_KERNELS


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.max_tokens], ids=lambda op: op.name)
def test_reference_runs_above_max_tokens(op):
    inputs = Inputs(op.max_tokens + 1, torch.float32, DEVICE)
    assert_sample_matches(op, FailOnLaunch(), next(iter(op.samples)), inputs)


class FailOnLaunch:
    def __getattr__(self, name):
        raise AssertionError(f"{name} was launched")


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_no_tokens_launch_nothing(op):
    for sample in op.samples.values():
        assert_matches_reference(op, FailOnLaunch(), sample(Inputs(0, torch.float32, "cpu")))


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_opcheck(op):
    sample = next(iter(op.samples.values()))
    torch.library.opcheck(op.overload, sample(Inputs(3, torch.float32, DEVICE)))


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 7])
@pytest.mark.parametrize(
    "op", [op for op in OPS.values() if HAS_GPU and op.kernels("cuda")], ids=lambda op: op.name
)
def test_replays_in_a_cuda_graph(op, num_tokens):
    sample = next(iter(op.samples.values()))
    captured_args, new_args = (sample(Inputs(num_tokens, torch.bfloat16, "cuda")) for _ in range(2))
    op(*copy.deepcopy(captured_args))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = op(*captured_args)
    for old, new in zip(captured_args, new_args, strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)
    graph.replay()
    expected_leaves = tree_leaves((op(*new_args), new_args))
    for actual, expected in zip(
        tree_leaves((results, captured_args)), expected_leaves, strict=True
    ):
        assert not isinstance(actual, torch.Tensor) or torch.equal(actual, expected)
