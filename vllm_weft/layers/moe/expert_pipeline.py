"""Runs a data-parallel MoE layer's large steps through `ChunkedDispatch`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group, get_ep_group
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.utils.flashinfer import is_flashinfer_autotuning

from vllm_weft.compat import vllm_moe_dispatch
from vllm_weft.layers.moe.chunked_dispatch import ChunkedDispatch
from vllm_weft.ops import int8_collectives
from vllm_weft.ops.collectives import get_shard_size
from vllm_weft.ops.exchange import supports_exchange
from vllm_weft.selection.compiler import get_max_captured_tokens
from vllm_weft.selection.features.expert_overlap import ExpertOverlap, parse_num_chunks
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import Selection, to_range

# Sending by owner costs a round trip for the row counts, so it must save this share of the rows.
_MIN_SAVED_FRACTION = 0.05


def attach_pipelines(config: VllmConfig) -> None:
    for layer in config.compilation_config.static_forward_context.values():
        if isinstance(layer, MoERunner):
            layer.expert_pipeline = ExpertPipeline(layer, config)


def compute_saved_fraction(num_experts: int, top_k: int, ep_size: int) -> float:
    """The probability that a rank owns none of a token's experts, if routing is uniform."""
    return math.comb(num_experts - num_experts // ep_size, top_k) / math.comb(num_experts, top_k)


class ExpertPipeline:
    """Each decision depends on the token counts of all ranks, and so is the same on all."""

    def __init__(self, runner: Any, config: VllmConfig) -> None:
        self.runner, self._config = runner, config
        self._token_counts, self._num_chunks = range(0), 1
        self._needs_warm_up = False

    @property
    def shape(self) -> str:
        config, method = self.runner.moe_config, self.runner.routed_experts.quant_method
        experts = type(method.moe_kernel.fused_experts if method.moe_kernel else method).__name__
        return (
            f"top-{config.experts_per_token} of {config.num_experts} experts of "
            f"{config.hidden_dim} x {config.intermediate_size_per_partition} in {experts}"
            f"{', with a shared expert' if self.runner.shared_experts else ''}"
        )

    @functools.cached_property
    def _group(self) -> Any:
        """The ranks whose tokens vLLM would gather."""
        return get_ep_group() if self.runner.moe_config.is_sequence_parallel else get_dp_group()

    def select_kernels(self, config: VllmConfig, plan: KernelPlan) -> dict[str, Selection]:
        name = ExpertOverlap.name
        if not plan.is_enabled(name):
            return {name: plan.selections[name]}
        supported = self._get_unsupported_reason() or plan.get_range(name)
        return {name: plan.select_for_layer(name, self.shape, supported)}

    def bind_kernels(self, config: VllmConfig, plan: KernelPlan) -> None:
        (selection,) = self.select_kernels(config, plan).values()
        if isinstance(selection, str):
            self.configure(range(0), 1)
            return
        variant = plan.get_shape_plan(ExpertOverlap.name, self.shape).variant
        self.configure(to_range(selection), parse_num_chunks(variant))
        self._needs_warm_up = True

    def configure(self, token_counts: range, num_chunks: int) -> None:
        """Pipeline the steps whose largest rank has `token_counts` tokens."""
        self._token_counts, self._num_chunks = token_counts, num_chunks
        vllm_moe_dispatch.set_dispatch_hook(self.runner, self if token_counts else None)

    def _get_unsupported_reason(self) -> str | None:
        runner, communicator = self.runner, self._group.device_communicator
        manager = get_ep_group().device_communicator.all2all_manager
        if type(manager) is not AgRsAll2AllManager:
            return f"vLLM dispatches with {type(manager).__name__}"
        if not supports_exchange(communicator):
            return "vLLM does not use NCCL directly"
        if getattr(communicator, "segment", None) and not ExpertOverlap().is_forced():
            return "on one host the cores that compute also copy the data"
        if type(runner.routed_experts).forward_modular is not RoutedExperts.forward_modular:
            return f"{type(runner.routed_experts).__name__} overrides forward_modular"
        return vllm_moe_dispatch.get_unsupported_reason(runner)

    def is_active(self) -> bool:
        return _get_max_num_tokens() in self._token_counts

    def run(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, run_shared: Callable[[], None]
    ) -> Tensor:
        """The routed experts' output for this rank's tokens."""
        num_tokens, communicator = _get_max_num_tokens(), self._group.device_communicator
        inputs = x, topk_weights, topk_ids
        is_int8 = int8_collectives.is_enabled(communicator, num_tokens)
        dispatch = ChunkedDispatch(communicator, self._num_chunks, is_int8)
        is_warm_up = x.is_cuda and (self._needs_warm_up or is_flashinfer_autotuning())
        if is_warm_up:
            self._warm_up(inputs)
        has_fixed_sizes = x.is_cuda and (
            num_tokens <= get_max_captured_tokens(self._config)
            or torch.cuda.is_current_stream_capturing()
        )
        if self._saves_rows and not (has_fixed_sizes or is_warm_up):
            chunks = dispatch.plan_by_owner(topk_ids, self._is_owner)
        else:
            sizes = get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank()
            chunks = dispatch.plan_broadcast(sizes)
        return dispatch.run(chunks, inputs, self._run_experts, run_shared)

    def _run_experts(self, *inputs: Tensor) -> Tensor:
        return vllm_moe_dispatch.run_local_experts(self.runner, *inputs)

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> None:
        """vLLM sizes its workspace, and FlashInfer tunes its kernels, on the largest step alone.

        That step is in chunks, so this runs as many rows as the largest one that is not.
        """
        self._needs_warm_up = False
        shard_size = get_shard_size(self._token_counts.start - 1, self.runner.moe_config.sp_size)
        rows = torch.arange(shard_size * self._group.world_size, device=inputs[0].device)
        self._run_experts(*(tensor[rows % len(tensor)] for tensor in inputs))

    @functools.cached_property
    def _saves_rows(self) -> bool:
        config = self.runner.moe_config
        if self.runner.routed_experts.expert_map is None:
            return False
        saved = compute_saved_fraction(config.num_experts, config.experts_per_token, config.ep_size)
        return saved >= _MIN_SAVED_FRACTION

    @functools.cached_property
    def _is_owner(self) -> Tensor:
        """See `ChunkedDispatch.plan_by_owner`. All ranks first read it in the same step."""
        is_local = self.runner.routed_experts.expert_map[: self.runner.moe_config.num_experts] >= 0
        row = torch.nn.functional.pad(is_local.to(torch.uint8), (0, 1))
        is_owner: Tensor = self._group.all_gather(row[None], 0).bool()
        return is_owner


def _get_max_num_tokens() -> int:
    return int(max(get_forward_context().dp_metadata.num_tokens_across_dp_cpu.tolist()))
