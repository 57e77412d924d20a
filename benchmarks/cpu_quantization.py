"""A model in bf16 and in FP8 on a CPU. Both engines run at once, and their rounds alternate.

python -m benchmarks.cpu_quantization MODEL [--strategy channel] [--output CSV]
"""

import argparse
import contextlib
import csv
import math
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks.quantize_checkpoint import DEFAULT_METHODS, quantize_checkpoint
from vllm_weft.benchmark.engine import Engine, EngineSpec
from vllm_weft.benchmark.worker_extension import BenchmarkWorkerExtension
from vllm_weft.benchmark.workloads import (
    Workload,
    configure_for_workloads,
    run_interleaved,
    wait_until_ready,
)

DECODE_WORKLOADS = [Workload(num_requests, 8, 33) for num_requests in (1, 4, 16)]
PREFILL_WORKLOAD = Workload(1, 512, 1)
NUM_ROUNDS = 9
PERPLEXITY_TEXT = Path(__file__).parents[1] / "docs" / "architecture.md"


class MemoryWorkerExtension(BenchmarkWorkerExtension):
    def measure_memory_gib(self) -> dict[str, float]:
        weight_bytes = sum(weight.nbytes for weight in self.get_model().parameters())
        resident_bytes = psutil.Process().memory_info().rss
        return {"Weights (GiB)": weight_bytes / 2**30, "Worker RSS (GiB)": resident_bytes / 2**30}


def measure_median_ms(engines: dict[str, Engine], workload: Workload) -> dict[str, float]:
    times = run_interleaved(engines, workload, NUM_ROUNDS, "cpu")
    print(
        workload,
        {name: list(map(round, samples)) for name, samples in times.items()},
        file=sys.stderr,
    )
    return {name: statistics.median(samples) for name, samples in times.items()}


def measure_engines(engines: dict[str, Engine], tokens: list[int]) -> dict[str, dict[str, float]]:
    results: dict[str, dict[str, float]] = {name: {} for name in engines}
    for workload in DECODE_WORKLOADS:
        # The warm-up of `run_interleaved` is too short to record and verify a CPU graph.
        for engine in engines.values():
            engine.call("measure_latency_ms", workload._replace(output_len=6), 0)
        total_ms = measure_median_ms(engines, workload)
        prefill_ms = measure_median_ms(engines, workload._replace(output_len=1))
        for name, row in results.items():
            step_ms = (total_ms[name] - prefill_ms[name]) / (workload.output_len - 1)
            row[f"TPOT at batch {workload.num_requests} (ms)"] = step_ms
    for name, latency_ms in measure_median_ms(engines, PREFILL_WORKLOAD).items():
        results[name][f"Prefill {PREFILL_WORKLOAD.input_len} (ms)"] = latency_ms
    for name, engine in engines.items():
        results[name] |= engine.call("call_worker", "measure_memory_gib")
        logprobs, _ = engine.call("score_tokens", tokens)
        results[name]["Perplexity"] = math.exp(-statistics.mean(logprobs))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--strategy", choices=DEFAULT_METHODS, default="block")
    parser.add_argument("--quantized", help="an FP8 checkpoint of the model, if there is one")
    parser.add_argument("--output", type=argparse.FileType("w"), default=sys.stdout)
    options = parser.parse_args()
    source = options.model if Path(options.model).is_dir() else snapshot_download(options.model)
    tokens = AutoTokenizer.from_pretrained(source).encode(PERPLEXITY_TEXT.read_text())
    flags = ["--dtype=bfloat16", f"--worker-extension-cls={__spec__.name}.MemoryWorkerExtension"]
    workloads = [*DECODE_WORKLOADS, PREFILL_WORKLOAD]

    with contextlib.ExitStack() as stack:
        if not (quantized := options.quantized):
            quantized = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
            method = DEFAULT_METHODS[options.strategy]
            quantize_checkpoint(Path(source), quantized, method, options.strategy)
        engines = {}
        for name, model in (("bf16", source), ("FP8", quantized)):
            spec = configure_for_workloads(
                EngineSpec(str(model), flags), workloads, shares_device=True
            )
            engines[name] = stack.enter_context(Engine(spec))
        for engine in engines.values():
            wait_until_ready(engine)
        results = measure_engines(engines, tokens[: PREFILL_WORKLOAD.input_len])

    writer = csv.writer(options.output, lineterminator="\n")
    writer.writerow(["", *results, "bf16 / FP8"])
    for metric, baseline in results["bf16"].items():
        value = results["FP8"][metric]
        writer.writerow([metric, f"{baseline:.2f}", f"{value:.2f}", f"{baseline / value:.2f}x"])


if __name__ == "__main__":
    main()
