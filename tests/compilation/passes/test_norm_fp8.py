"""The pass on vLLM's own per-token quantization, as Inductor sees it by default."""

import pytest
import torch
from vllm import ir
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

from tests.compilation.passes.graphs import compile_with_pass
from tests.conftest import DEVICE, DEVICE_MARKS
from vllm_weft.compilation.passes.norm_fp8 import NormFp8
from vllm_weft.ops.compare import TOLERANCES, assert_close
from vllm_weft.ops.rms_norm_fp8 import add_rms_norm_fp8
from vllm_weft.ops.samples import Inputs

pytestmark = DEVICE_MARKS


@pytest.fixture(scope="module")
def quantize():
    with set_current_vllm_config(VllmConfig()):
        return QuantFP8(static=False, group_shape=GroupShape.PER_TOKEN).forward_native


def run(model, dtype):
    new = Inputs(5, dtype, DEVICE)
    args = new.randn_per_token(96), new.randn_per_token(96), new.norm_weight(96)
    (values, scales, other), outcome, ops = compile_with_pass(NormFp8, model, *args)
    expected = model(*args)
    assert_close(values, expected[0])
    # Eager PyTorch rounds the norm to the input's dtype before it takes the scale.
    torch.testing.assert_close(scales, expected[1], rtol=TOLERANCES[dtype], atol=0)
    assert_close(other, expected[2])
    return outcome, ops


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("spelling", ["fused", "apart", "no add"])
def test_norm_and_quantization_become_one_op(quantize, spelling, dtype):
    def model(x, residual, gamma):
        if spelling == "fused":
            y, total = ir.ops.fused_add_rms_norm(x, residual, gamma, 1e-3)
        else:
            total = (x[None] + residual[None]) if spelling == "apart" else x
            y = ir.ops.rms_norm(total, gamma, 1e-3).view(-1, 96)
        return *quantize(y), total * 2

    outcome, ops = run(model, dtype)
    assert outcome.rewrites == ops.count(add_rms_norm_fp8.overload) == 1
    assert torch.ops.aten.amax.default not in ops


@pytest.mark.parametrize(("scale", "reason"), [(None, "has other users"), (3.0, "no norm comes")])
def test_unsupported_pattern_is_skipped_with_a_reason(quantize, scale, reason):
    def model(x, residual, gamma):
        y = ir.ops.rms_norm(x, gamma, 1e-3)
        return *quantize(y * scale if scale else y), y + residual

    outcome, ops = run(model, torch.float32)
    assert add_rms_norm_fp8.overload not in ops
    assert [reason in given for given in outcome.left_alone] == [True]
