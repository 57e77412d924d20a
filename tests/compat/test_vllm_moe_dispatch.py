import ast

import pytest
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from tests.compat.upstream import get_parameter_names, get_self_attributes, get_source
from vllm_weft.compat import vllm_moe_dispatch

pytestmark = pytest.mark.skipif(
    "hidden_states_scale" not in get_parameter_names(MoERunner._apply_quant_method),
    reason="Ascend's vLLM, where the hook is not used",
)


def test_runner_calls_the_steps_as_the_hook_expects():
    nodes = ast.walk(ast.parse(get_source(MoERunner._forward_impl)))
    calls = {ast.unparse(node.func): node for node in nodes if isinstance(node, ast.Call)}
    dispatch, experts, combine = (calls[f"self.{name}"] for name in vllm_moe_dispatch._STEPS)

    assert (len(dispatch.args), len(experts.args), len(combine.args)) == (2, 0, 2)
    assert {keyword.arg for keyword in experts.keywords} == {
        *("hidden_states", "hidden_states_scale", "router_logits", "input_ids"),
        *("shared_experts_input", "shared_experts_overlapping"),
    }


def test_modular_kernel_communicates_through_its_prepare_finalize():
    kernel = modular_kernel.FusedMoEKernelModularImpl

    for step in (kernel._prepare, kernel._finalize):
        assert "prepare_finalize" in get_self_attributes(step)
    assert "self.impl.prepare_finalize" in get_source(
        modular_kernel.FusedMoEKernel.prepare_finalize.fget
    )
