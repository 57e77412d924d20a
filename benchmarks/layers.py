"""Projections, experts and decode attention beside stock vLLM's kernels, on a GPU.

    python -m benchmarks.layers [projection] [experts] [attention] [--json] [--smoke]

`--smoke` takes one tiny shape for each part.
"""

import argparse
import json
import os
from collections.abc import Iterator

from rich.console import Console

from benchmarks import workloads
from vllm_weft.benchmark.machine import Machine
from vllm_weft.benchmark.results import WEFT_VARIANT, BenchmarkResult
from vllm_weft.cli.timing_table import render_results
from vllm_weft.selection.calibration.timing import measure_interleaved_us

# For each part: the title of a shape, the token counts, and the shapes.
SHAPES = {
    "projection": (
        "projection, {} x {}",
        (1, 2, 4, 8),
        [
            (*shape, "plain")
            for shape in (
                (5120, 2048),
                (2048, 4096),
                (1024, 3072),
                (24576, 4096),
                (4096, 12288),
                (3584, 18944),
                (1152, 896),
                (10240, 8192),
                (2880, 512),
            )
        ],
    ),
    "experts": (
        "experts, {1} of {0}, {2} x {3}",
        (1, 4, 8, 520, 1024, 2048, 8192),
        [
            (128, 8, 2048, 768),
            (8, 2, 4096, 14336),
            (32, 8, 1024, 512),
            (64, 6, 2048, 1408),
            (128, 8, 4096, 192),
        ],
    ),
    "attention": (
        "attention, {}/{} heads of {}, context {}",
        (1, 3, 8),
        [
            (*heads, seq_len)
            for heads in (
                (32, 4, 128),
                (32, 8, 128),
                (8, 1, 128),
                (32, 32, 128),
                (14, 2, 64),
                (8, 4, 256),
            )
            for seq_len in (200, 2048, 32768)
        ],
    ),
}
SMOKE_SHAPES = {
    "projection": (32, 64, "plain"),
    "experts": (8, 2, 64, 64),
    "attention": (2, 1, 64, 20),
}


def measure_part(part: str, is_smoke: bool) -> Iterator[BenchmarkResult]:
    title, token_counts, shapes = SHAPES[part]
    if is_smoke:
        token_counts, shapes = (1,), [SMOKE_SHAPES[part]]
    build = getattr(workloads, f"build_{part}_calls")
    baseline = workloads.get_stock_kernel_name(part)
    for shape in shapes:
        for num_tokens in token_counts:
            calls = {
                variant: build(*shape, num_tokens, not is_smoke, variant == baseline)
                for variant in (WEFT_VARIANT, baseline)
            }
            times = measure_interleaved_us(calls, "cuda", 3)
            yield BenchmarkResult(title.format(*shape), f"{num_tokens} tokens", "us", times)


def main() -> None:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - SHAPES.keys():
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(SHAPES)}")
    machine = Machine.detect()
    results = [r for part in options.parts or SHAPES for r in measure_part(part, options.smoke)]
    if options.json:
        rows = [result.to_json() for result in results]
        print(json.dumps({"subject": "layers", "machine": vars(machine), "rows": rows}))
    else:
        for section in render_results(f"layers on {machine}", results):
            Console().print(section)


if __name__ == "__main__":
    main()
