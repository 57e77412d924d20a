"""Times alternatives to the launch configurations in `vllm_weft/ops/backends/triton/tiling.py`.

    python -m benchmarks.tiling [FUNCTION ...]

Prints, for each shape, the current configuration's microseconds and the best alternatives.
"""

import functools
import itertools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.workloads import (
    Calls,
    build_attention_calls,
    build_experts_calls,
    build_projection_calls,
    build_sample_calls,
)
from vllm_weft.ops.backends.triton import tiling
from vllm_weft.selection.calibration.timing import measure_median_us


@dataclass
class Sweep:
    function: str
    label: str
    # Given whether to rotate inputs, which only timing needs.
    calls: Callable[[bool], Calls]
    alternatives: list[dict[str, int]]
    applies: Callable[..., bool] = field(default=lambda *shape: True)

    def patch_config(self, overrides: dict[str, int]):
        function = getattr(tiling, self.function)
        return mock.patch.object(
            tiling,
            self.function,
            lambda *s: replace(function(*s), **overrides) if self.applies(*s) else function(*s),
        )


def make_grid(**options: tuple[int, ...]) -> list[dict[str, int]]:
    return [
        dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())
    ]


def _make_gemv_grid(block_n: tuple[int, ...], num_warps: tuple[int, ...]) -> list[dict[str, int]]:
    return [
        config | {"BLOCK_K": 256 * config["num_warps"]}
        for config in make_grid(BLOCK_N=block_n, num_warps=num_warps, PREFETCH_BLOCKS=(8,))
    ]


def list_sweeps() -> Iterator[Sweep]:
    def sweep(function, calls, shape, alternatives, **more):
        label = " ".join(map(str, shape))
        return Sweep(function, label, functools.partial(calls, *shape), alternatives, **more)

    for num_tokens in (2, 256, 2048, 16384):
        for op, sample in (
            ("add_rms_norm_", "width 4096"),
            ("add_rms_norm_", "width 2880"),
            ("add_rms_norm_fp8", "width 4096"),
            ("add_rms_norm_fp8", "width 5120"),
            ("add_rms_norm_fp8", "width 4096, groups of 128"),
        ):
            yield sweep(
                "get_norm_config",
                build_sample_calls,
                (op, sample, num_tokens),
                make_grid(num_warps=(2, 4, 8, 16)),
            )
        for op in ("rotary_embedding", "attention_prologue"):
            shape = op, "32/4 heads of 128", num_tokens
            yield sweep(
                "get_rotary_config",
                build_sample_calls,
                shape,
                make_grid(BLOCK_M=(8, 16, 32), num_warps=(1, 2, 4, 8)),
            )

    tensor_core = make_grid(BLOCK_N=(16, 32), BLOCK_K=(256, 512, 1024), num_stages=(3, 5))
    for shape in (
        (5120, 2048, "norm"),
        (2048, 4096, "plain"),
        (128, 2048, "router"),
        (6144, 1024, "gated"),
        (1024, 3072, "plain"),
        (24576, 4096, "gated"),
        (4096, 12288, "plain"),
    ):
        yield sweep(
            "get_gemv_config",
            build_projection_calls,
            (*shape, 1),
            _make_gemv_grid((2, 4, 8, 16), (2, 4, 8)),
        )
        yield sweep("get_tensor_core_config", build_projection_calls, (*shape, 4), tensor_core)

    for shape in ((128, 8, 2048, 768),):
        for num_tokens in (1, 4, 8):
            yield sweep(
                "get_gate_up_config",
                build_experts_calls,
                (*shape, num_tokens),
                _make_gemv_grid((2, 4, 8), (1, 2, 4, 8)),
            )
            yield sweep(
                "get_down_config",
                build_experts_calls,
                (*shape, num_tokens),
                make_grid(BLOCK_N=(1, 2, 4), num_warps=(2, 4, 8)),
            )
        for num_tokens, gated in itertools.product((8192,), (True, False)):
            configs = make_grid(
                BLOCK_M=(128, 256),
                BLOCK_N=(128, 256),
                num_warps=(4, 8),
                num_stages=(3, 4),
                HALVE_LAST_TILE=(False, True),
            )
            configs = [t for t in configs if t["BLOCK_M"] * t["BLOCK_N"] == 4096 * t["num_warps"]]
            yield sweep(
                "get_grouped_matmul_config",
                build_experts_calls,
                (*shape, num_tokens),
                configs,
                applies=lambda *s, g=gated: s[-1] == g,
            )

    for shape in itertools.product((32,), (4, 8), (128,), (200, 4096, 32768), (1, 8)):
        yield sweep(
            "get_attention_config",
            build_attention_calls,
            shape,
            make_grid(NUM_SPLITS=(32, 64, 128), BLOCK_N=(32, 64, 128), num_stages=(2, 3)),
        )


def _select_sweeps(functions: list[str]) -> list[Sweep]:
    return [sweep for sweep in list_sweeps() if not functions or sweep.function in functions]


def _measure(sweep: Sweep, overrides: dict[str, int], measure: Callable[[], float]) -> float:
    with sweep.patch_config(overrides):
        try:
            return measure()
        except OutOfResources:
            return float("inf")


def _compile(functions: list[str], index: int, overrides: dict[str, int]) -> None:
    sweep = _select_sweeps(functions)[index]
    _measure(sweep, overrides, sweep.calls(False)[0])


def main(functions: list[str]) -> None:
    # All cores fill Triton's disk cache first, so that the timing process compiles nothing.
    jobs = [
        (functions, n, c)
        for n, sweep in enumerate(_select_sweeps(functions))
        for c in [{}, *sweep.alternatives]
    ]
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.starmap(_compile, jobs, chunksize=1)
    print(torch.cuda.get_device_name())
    for sweep in _select_sweeps(functions):
        measure = functools.partial(measure_median_us, sweep.calls(True), "cuda", 3)
        times = [(_measure(sweep, c, measure), list(c.values())) for c in sweep.alternatives]
        ranked = "  ".join(f"{','.join(map(str, config))}={us:.2f}" for us, config in sorted(times))
        print(f"{sweep.rule} {sweep.label}: {_measure(sweep, {}, measure):.2f} | {ranked}")


if __name__ == "__main__":
    main(sys.argv[1:])
