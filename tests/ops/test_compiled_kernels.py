"""What ptxas and the PTX show of the Triton kernels, for each GPU architecture."""

import json
import subprocess
import sys

import pytest

from tests.ops import mock_driver
from tests.ops.compile_kernels import MODELS
from tests.ops.ptx import find_early_accesses
from tests.ops.support import TRITON_KERNELS

# What a kernel may read before its wait, because no kernel in flight writes it.
EARLY_READS = {
    "_norm_linear": {"weight"},
    # `constant_metadata` promises that these are written before the step's first layer.
    "_attend_kv_splits": {"query_start_loc", "seq_lens", "block_table"},
    "_merge_kv_splits": {"query_start_loc", "seq_lens"},
    # It follows `_gate_up_by_token`, which triggers it only after waiting for the routing.
    "_down_by_token": {"w2", "topk_ids", "topk_weights"},
}
# Its successor is `_merge_kv_splits`, whose early reads are constant.
EARLY_TRIGGERS = {"_attend_kv_splits"}


def run_module(name, *arguments):
    command = [sys.executable, "-m", name, *arguments]
    env = mock_driver.create_environment()
    process = subprocess.run(command, capture_output=True, text=True, env=env)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


def test_new_sequence_length_compiles_nothing():
    run_module("tests.ops.count_compiles")


@pytest.mark.slow
@pytest.mark.parametrize(
    "models",
    [list(MODELS)[:1], pytest.param(list(MODELS)[1:], marks=pytest.mark.matrix)],
    ids=["one model", "other models"],
)
@pytest.mark.parametrize("capability", mock_driver.GPUS)
def test_kernels_fit_shared_memory_and_wait_for_their_inputs(capability, models):
    output = run_module("tests.ops.compile_kernels", str(capability), *models)

    kernels = list(map(json.loads, output.splitlines()))
    assert {kernel["name"] for kernel in kernels} == TRITON_KERNELS
    for kernel in kernels:
        assert kernel["shared_memory_bytes"] <= mock_driver.GPUS[capability].shared_memory_bytes
        expected = {
            "reads": sorted(EARLY_READS.get(kernel["name"], ())),
            "writes": [],
            "triggers_successor": kernel["name"] in EARLY_TRIGGERS,
            "exits": False,
        }
        assert kernel.get("before_wait") == (expected if capability >= 90 else None), kernel


PTX = """
.visible .entry k(
    .param .u64 .ptr .global .align 1 k_param_0,
    .param .u32 k_param_1,
    .param .u64 .ptr .global .align 1 k_param_2
)
{
    ld.param.b64 %rd1, [k_param_0];
    ld.param.b32 %r1, [k_param_1];
    ld.param.b64 %rd2, [k_param_2];
    mad.wide.u32 %rd3, %r1, 4, %rd2;
    @%p1 bra $L__BB0_1;
    griddepcontrol.wait; // dummy %r22
    ld.global.b32 { %r2 }, [ %rd1 + 0 ];
    ret;
$L__BB0_1:
    EARLY
    griddepcontrol.wait;
    st.global.b32 [ %rd1 + 0 ], { %r2 };
    ret;
}
"""


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("st.shared::cta.b32 [ %r1 + 0 ], %r1;", {}),
        ("@%p2 ld.global.b32 { %r2 }, [ %rd3 + 0 ];", {"reads": {2}}),
        ("cp.async.cg.shared.global [ %r1 + 0 ], [ %rd1 + 0 ], 0x10;", {"reads": {0}}),
        ("atom.global.add.u32 %r2, [ %rd1 + 0 ], %r1;", {"writes": {"atom.global.add.u32"}}),
        ("st.b32 [%rd1], %r1;", {"writes": {"st.b32"}}),
        ("griddepcontrol.launch_dependents;", {"triggers_successor": True}),
        ("@%p2 ret;", {"exits": True}),
    ],
)
def test_ptx_analysis_finds_an_access_on_one_branch(instruction, expected):
    early = find_early_accesses(PTX.replace("EARLY", instruction))
    assert {name: value for name, value in early._asdict().items() if value} == expected
