"""Imported by a CPU worker, this gives it a GPU's graph: ATen's matmuls and the CUDA MoE layer."""

from types import SimpleNamespace

import torch
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

from vllm_weft.compat.vllm_moe import OpaqueMoERunner
from vllm_weft.layers.moe import cuda as moe
from vllm_weft.layers.moe import support
from vllm_weft.plugin.cpu import worker
from vllm_weft.selection.features import experts as features


class Runner(moe.WeftMoERunner, OpaqueMoERunner):
    pass


def accept_as_triton_backend(runner):
    runner.routed_experts.quant_method.unquantized_backend = UnquantizedMoeBackend.TRITON


worker.linear = SimpleNamespace(
    overload=torch.nn.functional.linear, get_backend=lambda _: "reference"
)
op_registry_oot["MoERunner"] = Runner
support._get_unsupported_reason = accept_as_triton_backend
features.PREFILL_MIN_TOKENS_PER_EXPERT = features.PREFILL_MIN_TOKENS_PER_EXPERT_UNCAPTURED = 4

expert_calls = set()
run_fast_path = Runner.run_fast_path


def record_experts(runner, x, logits, input_ids, *norm):
    expert_calls.add((len(x), bool(norm)))
    return run_fast_path(runner, x, logits, input_ids, *norm)


Runner.run_fast_path = record_experts


class AsOnGpu:
    def pop_expert_calls(self):
        """The token count of each call of the CUDA layer's experts, and whether it had a norm."""
        calls = sorted(expert_calls)
        expert_calls.clear()
        return calls
