"""Measures every GPU figure of the docs, the README's first, and saves each as it completes.

    python -m benchmarks.gpu [--output DIRECTORY] [--start-at STEP] [--smoke]

With the default DIRECTORY, benchmarks/results/, it also updates the docs after each step. A step
that fails is reported and the others still run. `--smoke` runs each kind of step on a tiny shape,
to check the command itself; its times mean nothing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.update_docs import ROOT, update_docs
from vllm_weft.compat.inductor import write_atomic

RESULTS = ROOT / "benchmarks" / "results"
# The GiB that one engine needs, with its KV cache and activations. The first is the headline.
SHAPE_MEMORY_GIB = {
    "qwen3-30b-a3b": 67,
    "qwen3-8b": 29,
    "qwen3-0.6b": 11,
    "mixtral-3-layers": 13,
    "granite-1b-a400m": 8,
}
SERVED_SHAPES = "qwen3-30b-a3b", "qwen3-8b"
LOADS = *(f"{n}x128+128" for n in (1, 4, 32, 256)), "1x200+1", "1x1000+1", "2x4096+1"
_BENCH = "vllm_weft.cli", "bench"


class Step(NamedTuple):
    # The data file, without its suffix.
    name: str
    # A module and its arguments. The last line that it prints is the file's content.
    command: tuple[str, ...]
    memory_gib: int = 0


def _create_model_step(kind: str, shape: str, *options: str, memory_gib: int = 0) -> Step:
    return Step(f"{kind}/{shape}", (*_BENCH, "model", shape, "--json", *options), memory_gib)


def _create_engine_flags(*capture_sizes: int, **compilation: object) -> tuple[str, ...]:
    """Capturing vLLM's default sizes would take most of each start."""
    compilation["cudagraph_capture_sizes"] = capture_sizes
    return (f"--compilation-config={json.dumps(compilation)}",)


def list_steps(gpu_memory_gib: float) -> Iterator[Step]:
    flags = _create_engine_flags(1, 2, 4, 8, 32, 256, 512)
    for shape, memory_gib in SHAPE_MEMORY_GIB.items():
        options = ["--profile", *(f"--load={load}" for load in LOADS), *flags]
        options += ["--together"] * (2 * memory_gib <= gpu_memory_gib)
        yield _create_model_step("model", shape, *options, memory_gib=memory_gib)
    for shape in SERVED_SHAPES:
        command = "benchmarks.serve", shape, "--json", *flags
        yield Step(f"serve/{shape}", command, SHAPE_MEMORY_GIB[shape])
    yield Step("ops/gpu", (*_BENCH, "ops", "--json", "--tokens=1,256,2048,16384"))
    yield Step("ops/gpu-layers", ("benchmarks.layers", "--json"))
    for shape, memory_gib in SHAPE_MEMORY_GIB.items():
        options = ["--starts", "--rounds=2", f"--load={LOADS[0]}", f"--load={LOADS[-1]}", *flags]
        yield _create_model_step("start", shape, *options, memory_gib=memory_gib)


def list_smoke_steps() -> Iterator[Step]:
    # Inductor times its combo kernels, which takes minutes on a simulated GPU.
    flags = _create_engine_flags(1, 2, 4, 8, inductor_compile_config={"combo_kernels": False})
    flags += ("--max-num-batched-tokens=32",)
    options = "--together", "--rounds=2", "--load=1x8+3", *flags
    yield _create_model_step("model", "tiny-moe", "--profile", *options)
    serve_options = "--json", "--load=2x8+4", "--requests=4", "--kv-cache-memory-bytes=4194304"
    yield Step("serve/tiny-moe", ("benchmarks.serve", "tiny-moe", *serve_options, *flags))
    yield Step(
        "ops/gpu", (*_BENCH, "ops", "rotary_embedding", "--json", "--tokens=1", "--rounds=2")
    )
    yield Step("ops/gpu-layers", ("benchmarks.layers", "--json", "--smoke"))
    yield _create_model_step("start", "tiny-moe", "--starts", *options)


def run_step(step: Step, output_directory: Path) -> bool:
    """Returns whether it succeeded. A failure leaves the previous data file as it is."""
    command = [sys.executable, "-m", *step.command]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=ROOT, check=False)
    if process.returncode:
        return False
    content = json.dumps(json.loads(process.stdout.splitlines()[-1]), indent=1)
    write_atomic(str(output_directory / f"{step.name}.json"), f"{content}\n", make_dirs=True)
    if output_directory == RESULTS:
        update_docs(ROOT)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", metavar="DIRECTORY", type=Path)
    parser.add_argument("--start-at", metavar="STEP", help="resume an interrupted run")
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("no NVIDIA GPU was found")
    gpu_memory_gib = torch.cuda.get_device_properties(0).total_memory / 2**30
    steps = list(list_smoke_steps() if options.smoke else list_steps(gpu_memory_gib))
    names = [step.name for step in steps]
    if options.start_at not in (None, *names):
        parser.error(f"--start-at: {options.start_at!r} is not one of {', '.join(names)}")
    directory = Path(options.output or (tempfile.mkdtemp() if options.smoke else RESULTS)).resolve()
    directory.mkdir(parents=True, exist_ok=True)

    start_time, failed_names = time.monotonic(), []
    for step in steps[names.index(options.start_at or names[0]) :]:
        if step.memory_gib > gpu_memory_gib:
            outcome = f"skipped: it needs {step.memory_gib} GiB"
        elif run_step(step, directory):
            outcome = f"saved in {directory}"
        else:
            outcome = "FAILED"
            failed_names.append(step.name)
        print(f"{time.monotonic() - start_time:5.0f} s  {step.name}: {outcome}", flush=True)
    sys.exit(f"These steps failed: {', '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    main()
