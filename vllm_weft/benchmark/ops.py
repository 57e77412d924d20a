"""Benchmarks ops in bf16 against vLLM's kernels, Inductor, eager PyTorch and memory bandwidth."""

import functools
import importlib.util
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vllm_weft.benchmark import baselines
from vllm_weft.benchmark.results import WEFT_VARIANT, BenchmarkResult, ProgressCallback
from vllm_weft.ops import OPS
from vllm_weft.ops.samples import Inputs
from vllm_weft.selection.calibration.timing import get_num_input_copies, measure_interleaved_us

DEVICE = baselines.DEVICE


def _count_bytes(*tensors: torch.Tensor | None) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


@dataclass
class OpBenchmark:
    op: str
    samples: tuple[str, ...]
    # The bytes that the op must read and write, from its arguments.
    count_bytes: Callable[..., int]
    # Builds vLLM's native PyTorch implementation of the op.
    build_native: Callable[..., Any]
    kernels: dict[str, Callable[..., Any]]


BENCHMARKS = [
    OpBenchmark(
        "add_rms_norm_",
        ("width 4096", "width 2880"),
        lambda x, *_: 4 * _count_bytes(x),
        baselines.build_native_add_norm,
        {"vllm": baselines.run_vllm_add_norm, "liger_kernel": baselines.run_liger_add_norm},
    ),
    OpBenchmark(
        "npu_add_rms_norm_bias",
        ("width 4096",),
        lambda x, *_: 4 * _count_bytes(x),
        baselines.build_native_add_norm,
        {"vllm": baselines.run_vllm_add_norm},
    ),
    OpBenchmark(
        "rotary_embedding",
        ("32/4 heads of 128", "14/2 heads of 64"),
        lambda _, query, key, *rest: 2 * _count_bytes(query, key),
        baselines.build_native_rotary,
        {"vllm": baselines.run_vllm_rotary, "liger_kernel": baselines.run_liger_rotary},
    ),
    OpBenchmark(
        "attention_prologue",
        (
            "32/4 heads of 128",
            "16/8 heads of 128",
            "40/8 heads of 128",
            "14/2 heads of 64, no norm",
        ),
        lambda _, __, query, key, value, *rest: 2 * _count_bytes(query, key, value),
        baselines.build_native_prologue,
        {"vllm": baselines.run_vllm_prologue, "vllm with write": baselines.run_vllm_fused_prologue},
    ),
    OpBenchmark(
        "add_rms_norm_fp8",
        ("width 4096", "width 5120", "width 4096, groups of 128", "width 7168, groups of 128"),
        lambda x, *_: _count_bytes(x) * 7 // 2,
        baselines.build_native_norm_fp8,
        {"vllm": baselines.run_vllm_norm_fp8},
    ),
]


def _build_variants(benchmark: OpBenchmark, sample: str) -> dict[str, Callable[..., Any]]:
    torch.compiler.reset()
    op, inductor = OPS[benchmark.op], benchmark.build_native(baselines.compile_like_vllm)
    inductor(*op.samples[sample](Inputs(baselines.NUM_COMPILE_TOKENS, torch.bfloat16, DEVICE)))
    variants = {WEFT_VARIANT: op.overload, "inductor": inductor}
    if DEVICE == "cpu":
        return variants | {"eager": benchmark.build_native(lambda function: function)}
    installed = {
        name: function
        for name, function in benchmark.kernels.items()
        if importlib.util.find_spec(name.split()[0])
    }
    return variants | installed


def _run_benchmark(
    benchmark: OpBenchmark, sample: str, token_counts: Sequence[int], num_rounds: int
) -> Iterator[BenchmarkResult]:
    build_sample, variants = OPS[benchmark.op].samples[sample], _build_variants(benchmark, sample)
    for num_tokens in token_counts:
        factory = Inputs(num_tokens, torch.bfloat16, DEVICE)
        num_bytes = benchmark.count_bytes(*build_sample(factory))
        num_copies = get_num_input_copies(num_bytes // 2)
        num_repeats = -(-16 // num_copies) if DEVICE == "cuda" else 1
        # The bandwidth baseline: an in-place negation that moves the same number of bytes.
        calls: dict[str, Any] = {
            "bandwidth": [factory.randn(num_bytes // 4).neg_ for _ in range(num_copies)]
            * num_repeats
        }
        inputs = [build_sample(factory) for _ in range(num_copies)]
        for name, function in variants.items():
            if function(*inputs[0]) is not NotImplemented:
                calls[name] = [functools.partial(function, *args) for args in inputs] * num_repeats
        times = measure_interleaved_us(calls, DEVICE, num_rounds)
        roofline = statistics.median(times.pop("bandwidth"))
        yield BenchmarkResult(
            f"{benchmark.op}: {sample}", f"{num_tokens} tokens", "us", times, roofline
        )


def get_available_ops() -> list[str]:
    """The ops that have a benchmark, and a kernel on this device."""
    return [benchmark.op for benchmark in BENCHMARKS if OPS[benchmark.op].kernels(DEVICE)]


def measure_ops(
    ops: Sequence[str], token_counts: Sequence[int], num_rounds: int, progress: ProgressCallback
) -> list[BenchmarkResult]:
    jobs = [
        (benchmark, sample)
        for benchmark in BENCHMARKS
        if benchmark.op in ops
        for sample in benchmark.samples
    ]
    results: list[BenchmarkResult] = []
    for num_completed, (benchmark, sample) in enumerate(jobs):
        progress(f"{benchmark.op}: {sample}", num_completed, len(jobs))
        results += _run_benchmark(benchmark, sample, token_counts, num_rounds)
    return results
