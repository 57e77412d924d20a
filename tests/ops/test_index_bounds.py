"""An index outside its table is an error: an exception on a CPU, a device assertion on a GPU."""

import functools
import itertools
import re
import subprocess
import sys

import pytest
import torch

from tests.ops.support import build_arguments, find_smallest_samples, implementations
from vllm_weft.ops import OPS

# By argument name: a pattern of the kernels' error, and whether a negative index is one too.
INDEX_ARGUMENTS = {
    "positions": ("position.* is outside cos_sin_cache", True),
    "slot_mapping": ("outside the KV cache", False),
    "block_table": ("outside the KV cache", True),
    "seq_lens": ("outside the block table", True),
    "query_start_loc": ("query_start_loc", False),
    "state_indices": ("outside the state's slots", True),
    "topk_ids": ("not below the number of experts", False),
    "expert_map": ("not below the local expert count", False),
}
# `decode_attention` treats a negative length as zero.
OVERRIDES = {("decode_attention", "seq_lens"): ("longer than its block table", False)}
# Integer arguments that index nothing.
VALUE_ARGUMENTS = {"gumbel_argmax": {"seeds", "positions"}, "keep_likeliest": {"top_k"}}
INT32_ARGUMENTS = {"block_table", "seq_lens", "query_start_loc", "state_indices"}


def get_index_rule(op, name):
    return OVERRIDES.get((op.name, name), INDEX_ARGUMENTS[name])


def list_index_arguments(op):
    for name, sample_name in find_smallest_samples(op).items():
        tensor = build_arguments(op, sample_name)[name]
        is_integer = tensor.dtype in (torch.int32, torch.int64)
        if is_integer and name not in VALUE_ARGUMENTS.get(op.name, ()):
            yield name


def list_invalid_indices(op, name):
    """The largest index comes first. Truncated to 32 bits, an int64 one is zero or negative."""
    too_large = [2**31 - 1] if name in INT32_ARGUMENTS else [2**32, 2**31, 4096]
    return too_large + [-1] * get_index_rule(op, name)[1]


def build_invalid_arguments(op, name, index, device, num_tokens=3):
    arguments = build_arguments(op, find_smallest_samples(op)[name], device, num_tokens)
    if name == "query_start_loc":  # The last request ends one token past the query.
        arguments[name][-1] = num_tokens + 1
        if "seq_lens" in arguments:
            arguments["seq_lens"][-1] = num_tokens
    else:
        dtype = torch.int32 if name in INT32_ARGUMENTS else torch.int64
        arguments[name] = torch.full_like(arguments[name], index, dtype=dtype)
    return arguments


def run_on_gpu(op_name, name, index):
    arguments = build_invalid_arguments(OPS[op_name], name, index, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    OPS[op_name](*arguments.values())
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()


def assert_device_assertion(op, name, index):
    """In a subprocess, since a failed assertion ends the process's use of the GPU."""
    script = f"import tests.ops.test_index_bounds as t; t.run_on_gpu{op.name, name, index}"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    output = process.stdout + process.stderr
    assert process.returncode and re.search(get_index_rule(op, name)[0], output), output[-4000:]


@pytest.mark.parametrize(("op", "kernels", "device"), implementations())
def test_index_outside_its_table(op, kernels, device):
    for name in list_index_arguments(op):
        indices = list_invalid_indices(op, name)
        if device == "cuda":
            for index in {indices[0], indices[-1]}:
                assert_device_assertion(op, name, index)
            continue
        # `experts` has other kernels for one token.
        for index, num_tokens in itertools.product(
            indices, (3, 1) if op.name == "experts" else (3,)
        ):
            args = build_invalid_arguments(op, name, index, device, num_tokens).values()
            calls = [functools.partial(op.run_with, kernels)]
            if kernels is op.kernels(device):
                calls.append(op)
            for call in calls:
                with pytest.raises(Exception, match=get_index_rule(op, name)[0]):
                    call(*args)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_reference_rejects_index_outside_its_table(op):
    for name in list_index_arguments(op):
        for index in list_invalid_indices(op, name):
            args = build_invalid_arguments(op, name, index, "cpu").values()
            with pytest.raises((IndexError, ValueError), match=r"range|bounds|outside|not below"):
                op.reference(*args)
