"""`vllm serve` under `vllm bench serve`, stock against plugin, with random weights.

    python -m benchmarks.serve SHAPE [--output FILE] [--json] [--load LOAD --requests N] [FLAG ...]

Each server runs alone on the device and sizes its own KV cache. The flags are vLLM's. Each
server's results are also printed as a JSON line. FILE is a data file for benchmarks/results/serve/,
which --json prints in place of the table. A LOAD such as 4x128+24 replaces the default workloads.
"""

import argparse
import contextlib
import functools
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import requests
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast
from vllm.benchmarks import serve as bench
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_weft.benchmark.engine import EngineSpec
from vllm_weft.benchmark.machine import Machine
from vllm_weft.benchmark.process import LOOPBACK_ENV, start_server
from vllm_weft.benchmark.results import WEFT_VARIANT
from vllm_weft.benchmark.shapes import SHAPES, resolve_model
from vllm_weft.benchmark.worker_extension import BenchmarkWorkerExtension
from vllm_weft.benchmark.workloads import Workload

# `Workload.num_requests` is the concurrency. The second field is the total number of requests.
WORKLOADS = (
    (Workload(1, 128, 24), 100),
    (Workload(4, 128, 24), 100),
    (Workload(4, 128, 24, is_sampled=True), 100),
    (Workload(32, 128, 24), 256),
    (Workload(256, 128, 24), 768),
    (Workload(256, 128, 24, is_sampled=True), 768),
    (Workload(4, 8192, 24), 100),
)
# Output lengths vary by this ratio. With equal lengths, concurrent clients stay in lockstep, and
# TTFT then depends on how the first requests happened to be batched.
OUTPUT_RANGE_RATIO = 0.5
METRICS = "completed", "output_throughput", "median_tpot_ms", "median_ttft_ms", "mean_ttft_ms"


def save_tokenizer(directory: str, vocab_size: int) -> None:
    vocabulary = {f"w{index}": index for index in range(vocab_size)}
    words = Tokenizer(models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(directory)
    # Without a model's config, vLLM retries for seconds each time that it loads the tokenizer.
    AutoConfig.for_model("llama").save_pretrained(directory)


@contextlib.contextmanager
def start_benchmark_server(spec: EngineSpec, env: dict[str, str]) -> Iterator[str]:
    """The URL of a healthy server whose weights have a trained model's scale."""
    extension = f"{BenchmarkWorkerExtension.__module__}.{BenchmarkWorkerExtension.__name__}"
    flags = ["--disable-uvicorn-access-log", f"--worker-extension-cls={extension}", *spec.flags]
    # Development mode exposes /collective_rpc.
    env = os.environ | env | {"VLLM_SERVER_DEV_MODE": "1"}
    with (
        tempfile.TemporaryDirectory() as directory,
        start_server(spec.model, flags, env, Path(directory, "log"), verbose=True) as url,
    ):
        body = {"method": BenchmarkWorkerExtension.randomize_weights.__name__}
        requests.post(f"{url}/collective_rpc", json=body, timeout=600).raise_for_status()
        yield url


def run_workload(
    url: str, model: str, tokenizer: str, workload: Workload, num_requests: int, seed: int
) -> dict[str, float]:
    options = {
        "base-url": url,
        "model": model,
        "tokenizer": tokenizer,
        "dataset-name": "random",
        "random-input-len": workload.input_len,
        "random-output-len": workload.output_len,
        "random-range-ratio": json.dumps({"input": 0, "output": OUTPUT_RANGE_RATIO}),
        "max-concurrency": workload.num_requests,
        "num-prompts": num_requests,
        "seed": seed,
        **workload.sampling,
    }
    bench.add_cli_args(parser := FlexibleArgumentParser())
    flags = ["--disable-tqdm", *(f"--{name}={value}" for name, value in options.items())]
    with contextlib.redirect_stdout(sys.stderr):
        result = bench.main(parser.parse_args(flags))
    if result["completed"] != num_requests:
        raise SystemExit(f"{workload}: {result['completed']} of {num_requests} requests completed")
    return {metric: result[metric] for metric in METRICS}


def measure_server(
    spec: EngineSpec,
    tokenizer: str,
    workloads: Sequence[tuple[Workload, int]],
    variant: str,
    env: dict[str, str],
) -> dict[str, dict[str, float]]:
    with start_benchmark_server(spec, env) as url:
        metrics = requests.get(f"{url}/metrics", timeout=60).text
        num_blocks = int(re.findall(r'num_gpu_blocks="(\d+)"', metrics)[0])
        results = {"KV cache": {"num_blocks": num_blocks}}
        run = functools.partial(run_workload, url, spec.model, tokenizer)
        # Each run has its own seed, so no prompt is in the prefix cache.
        for seed, (workload, num_requests) in enumerate(workloads):
            # A warm-up: vLLM compiles some kernels at the first batch of their size.
            run(workload, min(2 * workload.num_requests, num_requests), len(workloads) + seed)
            results[str(workload)] = run(workload, num_requests, seed)
    print(json.dumps({"variant": variant, **results}), flush=True)
    return results


def main() -> None:
    os.environ.update(LOOPBACK_ENV)
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--output", metavar="FILE", type=Path)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--load", type=Workload.parse, action="append", default=[])
    parser.add_argument("--requests", type=int, default=100, help="the total for each --load")
    options, user_flags = parser.parse_known_args()
    workloads = [(workload, options.requests) for workload in options.load] or WORKLOADS
    if options.output and not os.access(options.output.parent, os.W_OK):
        parser.error(f"--output: {options.output.parent} is not a writable directory")
    machine = Machine.detect()
    baseline, baseline_env = machine.get_baseline()
    with tempfile.TemporaryDirectory() as tokenizer:
        save_tokenizer(tokenizer, SHAPES[options.shape]["vocab_size"])
        flags = [
            f"--tokenizer={tokenizer}",
            "--no-skip-tokenizer-init",
            f"--max-model-len={max(w.input_len + 2 * w.output_len for w, _ in workloads)}",
            f"--max-num-seqs={max(workload.num_requests for workload, _ in workloads)}",
            "--max-num-batched-tokens=8192",
        ]
        spec = resolve_model(EngineSpec(options.shape, flags + user_flags), num_layers=None)
        expected = measure_server(spec, tokenizer, workloads, baseline, baseline_env)
        actual = measure_server(spec, tokenizer, workloads, WEFT_VARIANT, {})
    run = {"subject": options.shape, "machine": vars(machine), "flags": user_flags}
    run["variants"] = {baseline: expected, WEFT_VARIANT: actual}
    if options.output:
        options.output.write_text(json.dumps(run, indent=1) + "\n")
    if options.json:
        print(json.dumps(run))
        return
    table = Table(
        "",
        "",
        baseline,
        WEFT_VARIANT,
        f"{WEFT_VARIANT} / {baseline}",
        title=options.shape,
        box=None,
    )
    for case, metrics in expected.items():
        for metric, value in metrics.items():
            cells = value, actual[case][metric], actual[case][metric] / value
            table.add_row(case, metric, *(f"{cell:.5g}" for cell in cells))
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
