from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from vllm import ir

from tests.compilation.passes.graphs import compile_with_pass
from tests.conftest import DEVICE, DEVICE_MARKS
from vllm_weft.compilation.passes.few_token_linear import FewTokenLinear
from vllm_weft.layers import layer_ops
from vllm_weft.ops.compare import assert_close
from vllm_weft.ops.norm_linear import ACTIVATIONS, norm_linear
from vllm_weft.report.records import Tokens
from vllm_weft.selection.plan import KernelPlan, ShapePlan

pytestmark = DEVICE_MARKS

HIDDEN_SIZE = 32


def gated(y, activation="silu"):
    return ACTIVATIONS[activation](y[..., :HIDDEN_SIZE]) * y[..., HIDDEN_SIZE:]


def mlp(activation):
    def model(x, residual, gamma, w, bias):
        y, residual_out = ir.ops.fused_add_rms_norm(x, residual, gamma, 1e-3)
        return gated(functional.linear(y, w, bias), activation), residual_out

    return model


def three_dimensions(x, residual, gamma, w, bias):
    residual_out = residual[None] + x[None]
    return gated(functional.linear(ir.ops.rms_norm(residual_out, gamma, 1e-3), w)), residual_out


def norm_with_two_users(x, residual, gamma, w, bias):
    y = ir.ops.rms_norm(x, gamma, 1e-3)
    return y * 2, functional.linear(y, w), functional.linear(y, w, bias)


def computed_gamma(x, residual, gamma, w, bias):
    return functional.linear(ir.ops.rms_norm(x, gamma + 1, 1e-3), w)


def partial_variance_norm(x, residual, gamma, w, bias):
    return functional.linear(ir.ops.rms_norm(x, gamma, 1e-3, 8), w)


def scaled_add(x, residual, gamma, w, bias):
    return functional.linear(ir.ops.rms_norm(torch.add(x, residual, alpha=2), gamma, 1e-3), w)


def swapped_halves(x, residual, gamma, w, bias):
    y = functional.linear(x, w)
    return functional.silu(y[:, HIDDEN_SIZE:]) * y[:, :HIDDEN_SIZE]


def clamped_gate(x, residual, gamma, w, bias):
    y = functional.linear(x, w)
    return functional.silu(y[:, :HIDDEN_SIZE].clamp(max=0.5)) * y[:, HIDDEN_SIZE:]


def gate_with_two_users(x, residual, gamma, w, bias):
    y = functional.linear(x, w)
    gate = functional.silu(y[:, :HIDDEN_SIZE])
    return gate * y[:, HIDDEN_SIZE:], gate


def separate_bias(x, residual, gamma, w, bias):
    return gated(bias + functional.linear(x, w))


def added_rows(x, residual, gamma, w, bias):
    return torch.addmm(residual.repeat(1, 2), x, w.T)


def run_pass(model, shape_plan=None):
    shapes = (
        (3, HIDDEN_SIZE),
        (3, HIDDEN_SIZE),
        (HIDDEN_SIZE,),
        (2 * HIDDEN_SIZE, HIDDEN_SIZE),
        (2 * HIDDEN_SIZE,),
    )
    args = [torch.randn(shape, device=DEVICE) for shape in shapes]
    name, shape = FewTokenLinear.name, f"a {2 * HIDDEN_SIZE} x {HIDDEN_SIZE} projection"
    plan = shape_plan and KernelPlan({name: Tokens(1, 8)}, {name: {shape: shape_plan}})
    results, outcome, ops = compile_with_pass(FewTokenLinear, model, *args, plan=plan)
    for actual, expected in zip(tree_leaves(results), tree_leaves(model(*args)), strict=True):
        assert_close(actual, expected)
    return outcome, ops


@pytest.mark.parametrize(
    ("model", "num_projections", "launches_saved"),
    [
        *((mlp(activation), 1, 2) for activation in ACTIVATIONS),
        (three_dimensions, 1, 2),
        (norm_with_two_users, 2, 1),
        (computed_gamma, 1, 0),
        (partial_variance_norm, 1, 0),
        (scaled_add, 1, 1),
        (swapped_halves, 1, 0),
        (clamped_gate, 1, 0),
        (gate_with_two_users, 1, 0),
        (separate_bias, 1, 1),
        (added_rows, 1, 0),
    ],
)
def test_fuses_only_what_the_op_computes(model, num_projections, launches_saved):
    outcome, ops = run_pass(model)
    assert outcome.rewrites == ops.count(torch.ops.weft.norm_linear.default) == num_projections
    assert outcome.totals["launches_saved"] == launches_saved


def test_computed_weight_falls_back_to_aten():
    outcome, ops = run_pass(lambda x, residual, gamma, w, bias: functional.linear(x, w * gamma))
    assert torch.ops.aten.mm.default in ops
    assert ["computed" in reason for reason in outcome.left_alone] == [True]


def test_shape_that_lost_its_timing_stays_on_aten():
    outcome, ops = run_pass(mlp("silu"), ShapePlan("it measured 0.68x"))

    assert (outcome.rewrites, outcome.left_alone) == (0, {"it measured 0.68x": 1})
    assert torch.ops.weft.norm_linear.default not in ops


@pytest.mark.parametrize("model", [mlp("silu"), mlp("gelu_tanh"), norm_with_two_users, added_rows])
@pytest.mark.parametrize(("tokens", "is_launched"), [(Tokens(1, 2), False), (Tokens(2, 4), True)])
def test_shape_that_won_for_some_counts_chooses_at_run_time(
    model, tokens, is_launched, monkeypatch
):
    layer_ops.register_ops()
    monkeypatch.setattr(layer_ops, "norm_linear", kernel := mock.Mock(wraps=norm_linear))

    outcome, ops = run_pass(model, ShapePlan(tokens, speedups={2: 1.2, 8: 0.68}))

    assert outcome.rewrites == ops.count(torch.ops.weft.layer_linear.default) > 0
    assert all(f"outside {tokens} tokens" in x and "0.68x" in x for x in outcome.left_alone)
    assert any(type(call.args[0]) is torch.Tensor for call in kernel.call_args_list) == is_launched
