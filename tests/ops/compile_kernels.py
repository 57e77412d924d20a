"""Compiles the kernels at real models' shapes, with no GPU, and prints a JSON line for each.

python -m tests.ops.compile_kernels CAPABILITY MODEL ...
"""

import json
import re
import sys
from typing import NamedTuple

import torch

from tests.ops.mock_driver import install_mock_driver
from tests.ops.ptx import find_early_accesses
from vllm_weft.ops import (
    OPS,
    attention_prologue,
    backend_registry,
    decode_attention,
    experts,
    int8_groups,
    norm_linear,
    rms_norm_fp8,
    route,
)
from vllm_weft.ops.samples import Inputs


class Shape(NamedTuple):
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    intermediate_size: int
    num_experts: int = 0
    top_k: int = 0


MODELS = {
    "qwen3-30b-a3b": Shape(2048, 32, 4, 128, 768, 128, 8),
    "qwen3-235b-a22b at TP=8": Shape(4096, 8, 1, 128, 192, 128, 8),
    "mixtral-8x7b": Shape(4096, 32, 8, 128, 14336, 8, 2),
    "granite-1b-a400m": Shape(1024, 16, 8, 64, 512, 32, 8),
    "gemma-4-26b-a4b": Shape(2816, 16, 8, 256, 704, 128, 8),
    "llama-3.1-405b": Shape(16384, 128, 8, 128, 53248),
    "smollm2-135m": Shape(576, 9, 3, 64, 1536),
}


class UninitializedInputs(Inputs):
    """Weights of several gigabytes take no memory until they are written."""

    def randn(self, *shape, scale=1.0, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype)


def list_calls(shape, has_fp8):
    """`(op name, sample, token counts)` for each part of a decoder layer."""
    hidden_size, num_heads, num_kv_heads, head_size, intermediate_size, num_experts, top_k = shape
    heads = num_heads, num_kv_heads, head_size
    make_projection = norm_linear._make_sample
    qkv_size = (num_heads + 2 * num_kv_heads) * head_size
    yield "norm_linear", make_projection(qkv_size, hidden_size, norm=True, add=True), (1, 8)
    yield "attention_prologue", attention_prologue._make_sample(*heads), (7,)
    yield "decode_attention", decode_attention._make_sample(*heads, 100), (7,)
    yield "requantize_int8_sum", int8_groups._make_terms_sample(2, hidden_size, False), (7,)
    if has_fp8:
        yield "add_rms_norm_fp8", rms_norm_fp8._make_sample(hidden_size, 64), (7,)
    if num_experts:
        yield "route", route._make_sample(num_experts, top_k), (7,)
        sizes = num_experts, top_k, hidden_size, intermediate_size
        yield "experts", experts.make_experts_sample(*sizes), (1, 100)
    else:
        yield "norm_linear", make_projection(2 * intermediate_size, hidden_size, "silu"), (1, 8)
        yield "norm_linear", make_projection(hidden_size, intermediate_size), (1, 8)


def describe_kernel(kernel):
    description = {"name": kernel.name, "shared_memory_bytes": kernel.metadata.shared}
    assert kernel.asm["cubin"].startswith(b"\x7fELF")
    if kernel.metadata.launch_pdl:
        signature = re.search(r"tt\.func public .*", kernel.asm["ttgir"])[0]
        names = re.findall(r"%([\w.]+):", signature)
        early = find_early_accesses(kernel.asm["ptx"])
        reads = sorted(names[index] for index in early.reads)
        description["before_wait"] = early._asdict() | {"reads": reads, "writes": [*early.writes]}
    return description


def main(capability, models):
    install_mock_driver(capability, lambda kernel: print(json.dumps(describe_kernel(kernel))))
    for model in models:
        for name, sample, token_counts in list_calls(MODELS[model], has_fp8=capability >= 89):
            for num_tokens in token_counts:
                args = sample(UninitializedInputs(num_tokens, torch.bfloat16, "cpu"))
                # As in an engine, where the metadata does not change during a step.
                args = (*args[:7], 0, True) if name == "decode_attention" else args
                OPS[name].run_with(backend_registry.load_kernels("triton", OPS[name].file), *args)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
