import pytest
import torch
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from tests.compat.upstream import get_parameter_names, get_self_attributes
from vllm_weft.compat import vllm_moe


@pytest.mark.parametrize(
    ("subclass", "name"),
    [
        (vllm_moe.OpaqueMoERunner, "_select_forward"),
        (vllm_moe.FastPathMoERunner, "_forward_impl"),
        (vllm_moe.FastPathMoERunner, "_apply_quant_method"),
    ],
)
def test_overrides_match_their_parents(subclass, name):
    expected = get_parameter_names(getattr(MoERunner, name))

    assert get_parameter_names(vars(subclass)[name]) == expected


def test_parents_have_no_step_that_the_overrides_omit():
    gate = {"gate", "_fse_fuse_gate", "_combined_gate_weight"}
    dispatch = {"_sequence_parallel_context", "_maybe_dispatch"}
    experts = {"routed_experts", "_shared_experts"}

    assert "_select_forward" in get_self_attributes(MoERunner.__init__)
    assert get_self_attributes(MoERunner._forward_impl) == {
        *(*gate, *dispatch, *experts),
        *("_apply_quant_method", "_maybe_combine"),
    }
    assert get_self_attributes(MoERunner._apply_quant_method) == {
        *experts,
        *("_maybe_apply_shared_experts", "_quant_method", "moe_config", "router"),
    }


def test_router_state_is_found():
    plain = FusedTopKBiasRouter(top_k=2, global_num_experts=4)
    hashed = FusedTopKBiasRouter(top_k=2, global_num_experts=4, hash_indices_table=torch.ones(1))

    assert (vllm_moe.has_hash_routing(plain), vllm_moe.has_hash_routing(hashed)) == (False, True)
    assert not vllm_moe.has_routing_replay(plain)


def test_select_experts_calls_the_patched_routing():
    router, logits = CPURouter(top_k=1, global_num_experts=4), torch.zeros(1, 4)
    vllm_moe.patch_compute_routing(router, lambda *_, **__: (torch.ones(1, 1), torch.tensor([[3]])))

    assert router.select_experts(logits, logits)[1].tolist() == [[3]]
