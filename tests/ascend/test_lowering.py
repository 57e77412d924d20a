"""The real triton-ascend lowers each kernel for an Ascend 910B, within its on-chip buffer."""

from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.ascend.machine import HAS_NPU, OP_NAMES, needs_packages
from tests.ascend.mock_cann import CHIP
from vllm_weft.ops import OPS, backend_registry
from vllm_weft.ops.backends.ascend import tiling
from vllm_weft.ops.rotary_embedding import make_sample_cos_sin_cache, make_sample_positions
from vllm_weft.ops.samples import Inputs

pytestmark = [needs_packages, pytest.mark.skipif(HAS_NPU, reason="here the kernels really run")]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True, scope="module")
def mock_driver():
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("npu", CHIP, 0)
    driver.get_current_device.return_value = 0
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        yield


def get_compiler_log(name, *args) -> str:
    """The compiler plans memory and then stops, at the assembler, which comes with CANN."""
    from triton.compiler.errors import MLIRCompilationError

    op = OPS[name]
    with pytest.raises(MLIRCompilationError) as raised:
        op.run_with(backend_registry.load_kernels("ascend", op.file), *args)
    return str(raised.value)


def assert_lowers(name, *args):
    log = get_compiler_log(name, *args)
    assert "Cannot find bisheng" in log, log
    # It may recover from an overflow, by disabling double buffering.
    assert "overflow" not in log, log


@pytest.mark.parametrize(
    ("name", "sample"), [(name, sample) for name in OP_NAMES for sample in OPS[name].samples]
)
def test_samples(name, sample):
    op = OPS[name]
    args = op.samples[sample](Inputs(3, torch.bfloat16, "cpu"))
    if reason := op.check(*op.fill_defaults(args)):
        pytest.skip(f"no kernel runs: {reason}")
    assert_lowers(name, *args)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("hidden_size", [8, 128, 1000, 4096, 5120, 8192, 16384])
def test_add_norm_with_bias(hidden_size, dtype):
    inputs = Inputs(3, dtype, "cpu")
    x, gamma = inputs.randn_per_token(hidden_size), inputs.norm_weight(hidden_size)
    assert_lowers("npu_add_rms_norm_bias", x, x, gamma, gamma)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(("head_size", "rotary_dim"), [(32, 32), (128, 128), (192, 64), (512, 512)])
def test_multi_axis_rotary_over_16384_channels(head_size, rotary_dim, is_neox, dtype):
    inputs, sections = Inputs(3, dtype, "cpu"), [rotary_dim // 4, rotary_dim // 8, rotary_dim // 8]
    query, key = (
        inputs.randn_per_token(16384 // head_size * head_size),
        inputs.randn_per_token(8 * head_size),
    )
    positions, cache = (
        make_sample_positions(inputs, sections),
        make_sample_cos_sin_cache(inputs, rotary_dim),
    )
    assert_lowers("rotated", positions, query, key, head_size, cache, is_neox, sections, True)


def test_compiler_rejects_a_tile_that_is_too_large(monkeypatch):
    monkeypatch.setattr(tiling, "_NORM_ELEMENTS", 16384)
    monkeypatch.setattr(tiling, "get_norm_config", tiling.get_norm_config.__wrapped__)
    x = torch.empty(3, 16384)
    assert "ub overflow" in get_compiler_log("npu_add_rms_norm_bias", x, x, x[0], x[0])
