"""Projections, experts and decode attention beside stock vLLM's kernels, on a GPU.

    python -m benchmarks.layers [projection] [experts] [attention]

Each cell is vLLM's microseconds, then vllm-weft's, for the column's token count.
"""

import os
import sys

import torch
from rich.console import Console
from rich.table import Table

from benchmarks import workloads
from vllm_weft.benchmark.timing import measure_median_us

SHAPES = {
    "projection": (
        "out_features, in_features",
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
        "num_experts, top_k, hidden_size, intermediate_size",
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
        "num_heads, num_kv_heads, head_size, seq_len",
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


def main(parts: list[str]) -> None:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    print(torch.cuda.get_device_name())
    for part in parts or SHAPES:
        heading, token_counts, shapes = SHAPES[part]
        table = Table(heading, *map(str, token_counts), title=part, box=None)
        build = getattr(workloads, f"build_{part}_calls")
        for shape in shapes:
            pairs = (
                [
                    measure_median_us(build(*shape, num_tokens, True, stock), "cuda", 3)
                    for stock in (True, False)
                ]
                for num_tokens in token_counts
            )
            table.add_row(", ".join(map(str, shape)), *(f"{a:.1f} / {b:.1f}" for a, b in pairs))
        Console(width=150).print(table)


if __name__ == "__main__":
    main(sys.argv[1:])
