"""Fails if a new sequence length compiles a Triton kernel for sm_90 or grows its launch cache."""

import re

import torch

from tests.ops.mock_driver import install_mock_driver
from vllm_weft.ops import OPS, backend_registry, decode_attention
from vllm_weft.ops.backends.triton.launch import Kernel
from vllm_weft.ops.samples import Inputs

# Triton specializes an integer that is 1, or a multiple of 16.
LENGTHS = 301, 1, 302, 16, 255


def build_norm_arguments(length, hidden_size):
    x = torch.empty(3, length + 2, 2 * hidden_size, dtype=torch.bfloat16)
    sliced = x[:, 1:-1, :hidden_size]
    for view in (sliced[:1].contiguous(), sliced.contiguous(), sliced, sliced.transpose(0, 1)):
        yield view, view.new_empty(view.shape), view.new_empty(hidden_size), 1e-6


def build_sample_arguments(op_name, sample_name):
    sample = OPS[op_name].samples[sample_name]
    return lambda length: [sample(Inputs(length, torch.bfloat16, "cpu"))]


def build_decode_arguments(length):
    sample = decode_attention._make_sample(8, 2, 128, max_seq_len=length)
    return [sample(Inputs(length % 8 + 1, torch.bfloat16, "cpu"))]


CASES = [
    ("add_rms_norm_", lambda length: build_norm_arguments(length, 1024)),
    ("add_rms_norm_", lambda length: build_norm_arguments(length, 72)),
    ("decode_attention", build_decode_arguments),
    *(
        (op_name, build_sample_arguments(op_name, sample_name))
        for op_name, sample_name in (
            ("add_rms_norm_fp8", "width 4096, groups of 128"),
            ("attention_prologue", "sections"),
            ("rotated", "partial sections"),
            ("route", "8 of 128"),
            ("sum_int8", "2 terms of 4096"),
        )
    ),
]


def main():
    compiled_kernels, kernels = {}, set()
    install_mock_driver(90, lambda compiled: compiled_kernels.setdefault(id(compiled), compiled))
    launch = Kernel.__call__

    def record_launch(kernel, *args, **kwargs):
        kernels.add(kernel)
        launch(kernel, *args, **kwargs)

    Kernel.__call__ = record_launch
    for op_name, build_calls in CASES:
        op, cache_sizes = OPS[op_name], []
        compiled_kernels.clear()
        for length in LENGTHS:
            for args in build_calls(length):
                op.run_with(backend_registry.load_kernels("triton", op.file), *args)
            cache_sizes.append(sum(len(kernel._specializations) for kernel in kernels))
        names = [compiled.name for compiled in compiled_kernels.values()]
        assert names and len(names) == len(set(names)), (op_name, names)
        # A dimension of size 1 may have another stride, and so one more entry.
        assert cache_sizes[1] == cache_sizes[-1], (op_name, cache_sizes)
        if op_name == "add_rms_norm_":
            (compiled,) = compiled_kernels.values()
            accesses = re.findall(r"(?:ld|st)\.global\S*", compiled.asm["ptx"])
            assert accesses and all(".v4." in access for access in accesses), accesses


def check_projection_compiles_once_for_every_small_batch():
    compiled_names, compile_kernel = [], Kernel._compile

    def record_compile(kernel, *args):
        compiled_names.append(kernel.jit.__name__)
        return compile_kernel(kernel, *args)

    Kernel._compile = record_compile
    op = OPS["norm_linear"]
    for num_tokens in range(1, 9):
        args = op.samples["large, silu"](Inputs(num_tokens, torch.bfloat16, "cpu"))
        op.run_with(backend_registry.load_kernels("triton", op.file), *args, True)
        assert compiled_names == ["_norm_linear", "_rms_norm", "_tensor_core_linear"]


if __name__ == "__main__":
    main()
    check_projection_compiles_once_for_every_small_batch()
