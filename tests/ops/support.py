"""The backends, dtypes and arguments that op tests run on."""

import functools
import re
from pathlib import Path

import pytest
import torch

from tests.conftest import HAS_GPU
from vllm_weft.ops import OPS, backend_registry
from vllm_weft.ops.backends import triton
from vllm_weft.ops.compare import assert_matches_reference
from vllm_weft.ops.samples import Inputs

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# The samples that `check` sends to the reference. Every other one must reach a kernel.
REFERENCE_SAMPLES = {"every other column"}
TRITON_KERNELS = {
    name
    for path in Path(triton.__file__).parent.glob("*.py")
    for name in re.findall(r"^@kernel\(.*?^def (\w+)", path.read_text(), re.MULTILINE | re.DOTALL)
}


def _list_targets():
    if HAS_GPU:
        yield "triton", "cuda"
    for backend in backend_registry.BUILT_IN:
        if not backend_registry.unavailable(backend, "cpu"):
            yield backend, "cpu"


TARGETS = list(_list_targets())


def implementations(*names):
    """pytest parameters (op, kernels, device), for every backend that runs here."""
    return [
        pytest.param(op, kernels, device, id=f"{op.name}-{backend}-{device}")
        for op in ([OPS[name] for name in names] or OPS.values())
        for backend, device in TARGETS
        if (kernels := backend_registry.load_kernels(backend, op.file))
    ]


class LaunchCounter:
    """Wraps a backend's module and counts the calls to its functions."""

    def __init__(self, kernels):
        self.kernels, self.launch_count = kernels, 0

    def __getattr__(self, name):
        def launch(*args, **kwargs):
            self.launch_count += 1
            getattr(self.kernels, name)(*args, **kwargs)

        return launch


def run_kernel(op, kernels, *args):
    """`op.run_with`, which fails if the reference ran in place of the kernel."""
    counter = LaunchCounter(kernels)
    result = op.run_with(counter, *args)
    assert counter.launch_count, f"{op.name} launched no kernel"
    return result


def assert_kernel_matches(op, kernels, args, expect_launch=True):
    """The values match the reference's, and a kernel ran exactly if `expect_launch`."""
    counter = LaunchCounter(kernels)
    assert_matches_reference(op, counter, args)
    assert bool(counter.launch_count) == expect_launch, f"{counter.launch_count} launches"


def assert_sample_matches(op, kernels, sample_name, inputs):
    exceeds_limit = op.max_tokens is not None and inputs.num_tokens > op.max_tokens
    expect_launch = sample_name not in REFERENCE_SAMPLES and not exceeds_limit
    if inputs.device == "cuda" and "fp8" in f"{op.name} {sample_name}".lower():
        expect_launch &= torch.cuda.get_device_capability() >= (8, 9)
    assert_kernel_matches(op, kernels, op.samples[sample_name](inputs), expect_launch)


def build_arguments(op, sample_name=None, device="cpu", num_tokens=3, dtype=torch.float32):
    """All the arguments of a sample, by name. The default is the op's first sample."""
    sample = op.samples[sample_name or next(iter(op.samples))]
    values = sample(Inputs(num_tokens, dtype, device))
    return dict(zip(op.argument_names, op.fill_defaults(values), strict=True))


def get_tensors(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}


@functools.cache
def find_smallest_samples(op):
    """For each tensor argument, the name of the smallest sample that passes it to a kernel."""
    samples = {
        name: get_tensors(build_arguments(op, name))
        for name in op.samples
        if name not in REFERENCE_SAMPLES
    }
    largest_first = sorted(samples, key=lambda name: -sum(map(torch.numel, samples[name].values())))
    return {
        argument: name
        for name in largest_first
        for argument, tensor in samples[name].items()
        if tensor.numel()
    }
