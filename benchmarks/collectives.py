"""Microseconds for the step between two tensor-parallel blocks, on CPU ranks of one host.

python benchmarks/collectives.py [--ranks 2] [--width 2048] [--dtype bfloat16]
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

TOKEN_COUNTS = (1, 2, 16, 64, 256, 1024, 2048, 4096)
NUM_ROUNDS = 9


def measure_seconds_per_call(step: Callable[[], object], num_calls: int) -> float:
    """The mean time per call on the slowest rank."""
    step()
    start = time.perf_counter()
    for _ in range(num_calls):
        step()
    elapsed = torch.tensor((time.perf_counter() - start) / num_calls)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item()


def create_variants(
    communicator, num_tokens: int, options: argparse.Namespace
) -> list[Callable[[], object]]:
    dtype, add_norm_ = getattr(torch, options.dtype), torch.ops.weft.add_rms_norm_.default
    x, residual = torch.zeros(2, num_tokens, options.width, dtype=dtype)
    shard = residual[: -(-num_tokens // options.ranks)].clone()
    gamma = torch.ones(options.width, dtype=dtype)

    # The baselines normalize in place, their fastest form, and gloo reduces in place too.
    def run_with_gloo() -> None:
        dist.all_reduce(x)
        add_norm_(x, residual, gamma, 1e-6)

    return [
        run_with_gloo,
        lambda: add_norm_(communicator.all_reduce(x), residual, gamma, 1e-6),
        lambda: communicator.reduce_scatter_norm_gather(x, shard, gamma, 1e-6),
    ]


def run_rank(rank: int, store: Path, options: argparse.Namespace) -> None:
    from vllm_weft.plugin.cpu.communicator import WeftCpuCommunicator
    from vllm_weft.plugin.cpu.resources import keep_freed_memory

    keep_freed_memory()
    torch.set_num_threads(max(torch.get_num_threads() // options.ranks, 1))
    dist.init_process_group("gloo", f"file://{store}", world_size=options.ranks, rank=rank)
    communicator = WeftCpuCommunicator(dist.group.WORLD, None, dist.group.WORLD, "tp:0")
    if rank == 0:
        print("tokens  gloo + norm  shared + norm      fused  vs gloo  vs shared")
    for num_tokens in TOKEN_COUNTS:
        variants, num_calls = (
            create_variants(communicator, num_tokens, options),
            max(2000 // (num_tokens + 20), 3),
        )
        rounds = [
            [measure_seconds_per_call(step, num_calls) for step in variants]
            for _ in range(NUM_ROUNDS)
        ]
        gloo, shared, fused = (
            statistics.median(times) * 1e6 for times in zip(*rounds, strict=True)
        )
        if rank == 0:
            ratios = f"{gloo / fused:8.1f}x{shared / fused:10.2f}x"
            print(f"{num_tokens:6}{gloo:13.1f}{shared:15.1f}{fused:11.1f}{ratios}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    options = parser.parse_args()
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="WARNING"
    )
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run_rank, (Path(directory, "store"), options), options.ranks)


if __name__ == "__main__":
    main()
