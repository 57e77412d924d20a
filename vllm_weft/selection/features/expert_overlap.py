"""Pipelining an MoE layer's dispatch, experts and combine between data-parallel ranks."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from vllm_weft import settings
from vllm_weft.ops.collectives import get_shard_size
from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.feature import Kind, LoadedModel, Probe
from vllm_weft.selection.features import overlap_probe, probing
from vllm_weft.selection.features.experts import create_routing_inputs
from vllm_weft.selection.features.overlap_feature import (
    OverlapFeature,
    format_variants,
    parse_variant,
)
from vllm_weft.selection.features.requirements import get_batch_invariance_reason
from vllm_weft.selection.overlap import get_token_index_cause
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Of the other ranks' tokens. A rank's own tokens are two more.
_CHUNK_COUNTS = 2, 4


def parse_num_chunks(variant: str) -> int:
    return parse_variant(variant, _CHUNK_COUNTS)


class ExpertOverlap(OverlapFeature):
    name, kind = "expert_overlap", Kind.LAYER
    no_layer_reason = "the model has none of vLLM's standard MoE layers"

    def get_rank_group(self) -> Any:
        from vllm.distributed import get_ep_group

        return get_ep_group()

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        parallel, device_type = config.parallel_config, config.device_config.device_type
        if parallel.data_parallel_size == 1 or not parallel.is_moe_model:
            return "it is for MoE models with data_parallel_size above 1"
        if device_type not in overlap_probe.TOKEN_COUNTS:
            return "it is for CPUs and NVIDIA GPUs"
        if parallel.use_ubatching:
            return "microbatching overlaps its work with vLLM's own dispatch"
        if parallel.enable_elastic_ep:
            return "enable_elastic_ep=True is not supported"
        if reason := get_batch_invariance_reason() or get_token_index_cause(config):
            return reason
        if forced:
            return Tokens(settings.OVERLAP_MIN_TOKENS.get() or 2)
        return Tokens(overlap_probe.TOKEN_COUNTS[device_type][0])

    def _create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe]:
        variants = format_variants(_CHUNK_COUNTS)
        for (shape, tokens), layers in probing.group_kernel_layers(model, plan, self.name).items():
            counts = overlap_probe.list_token_counts(model, tokens)
            create_case = functools.partial(_create_case, model, layers)
            yield Probe(shape, tokens, counts, create_case, variants)


def _create_case(model: LoadedModel, runners: Sequence[Any], num_tokens: int, variant: str) -> Case:
    """One layer's whole op, with `num_tokens` tokens on each data-parallel rank."""
    from vllm.forward_context import DPMetadata, create_forward_context, override_forward_context

    from vllm_weft.compat.vllm_moe_dispatch import run_moe_op

    runner, config = runners[len(runners) // 2], model.config
    moe_config = runner.moe_config
    builder = probing.CaseBuilder(model, get_shard_size(num_tokens, moe_config.sp_size))
    # Equal rows on all ranks would hide a message from the wrong rank.
    x, logits, input_ids = (
        tensor.roll(torch.distributed.get_rank(), 0)
        for tensor in create_routing_inputs(builder, moe_config)
    )
    hidden_size = config.model_config.get_hidden_size()
    shared_input = builder.randn_per_token(hidden_size) if runner.shared_experts else None
    token_counts = torch.full((moe_config.dp_size,), num_tokens, dtype=torch.int32, device="cpu")
    context = create_forward_context(None, config, dp_metadata=DPMetadata(token_counts))

    def run_whole(index: int = 0) -> Any:
        with override_forward_context(context):
            return run_moe_op(runner, x, logits, shared_input, input_ids)

    def run_chunks(index: int) -> Any:
        runner.expert_pipeline.configure(range(1, num_tokens + 1), parse_num_chunks(variant))
        try:
            return run_whole()
        finally:
            runner.expert_pipeline.configure(range(0), 1)

    return Case(run_chunks, run_whole, run_whole, tolerance=overlap_probe.get_tolerance())
