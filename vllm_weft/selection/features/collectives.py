"""The passes that rewrite tensor-parallel collectives."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from vllm_weft import settings
from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.compiler import get_uncompiled_reason
from vllm_weft.selection.feature import Feature, Kind, LoadedModel, Probe
from vllm_weft.selection.features import overlap_probe
from vllm_weft.selection.features.overlap_feature import (
    OverlapFeature,
    format_variants,
    parse_variant,
)
from vllm_weft.selection.plan import DEFAULT_VARIANT, KernelPlan, ShapePlan
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig

SINGLE_RANK_REASON = "there is one tensor-parallel rank"
_OVERLAP_SHAPE = "a decoder layer with its all-reduces"
# More chunks leave less of a collective exposed, but each reads the weights again.
_CHUNK_COUNTS = {"cpu": (4, 2), "cuda": (2, 4)}


def _get_fixed_collectives_reason(config: "VllmConfig") -> str | None:
    """Why no pass may rewrite the tensor-parallel collectives, or None."""
    from vllm import envs

    if config.parallel_config.tensor_parallel_size == 1:
        return SINGLE_RANK_REASON
    if envs.VLLM_BATCH_INVARIANT:
        return "batch-invariant mode needs one order of summation for every token count"
    if config.parallel_config.use_ubatching:
        return "microbatching overlaps its work with vLLM's own all-reduce"
    # No setting that the other reasons name would remove this one.
    return get_uncompiled_reason(config)


class SequenceParallel(Feature):
    """By default it only removes collectives, which needs no timing."""

    name, kind = "sequence_parallel", Kind.PASS

    def is_forced(self) -> bool:
        return super().is_forced() or settings.SP_MIN_TOKENS.get() is not None

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        if reason := _get_fixed_collectives_reason(config):
            return reason
        if start := settings.SP_MIN_TOKENS.get():
            return Tokens(start)
        model, parallel = config.model_config, config.parallel_config
        if not forced and not (model and model.is_moe and parallel.use_sequence_parallel_moe):
            return f"it would remove no collective here; {settings.SP_MIN_TOKENS.name} turns it on"
        return Tokens(_get_max_fused_all_reduce_tokens(config) + 1)


def _get_max_fused_all_reduce_tokens(config: "VllmConfig") -> int:
    """The largest token count that vLLM's fused all-reduce and norm takes."""
    passes, model = config.compilation_config.pass_config, config.model_config
    if not (passes.fuse_allreduce_rms and model):
        return 0
    size = passes.flashinfer_max_size(config.parallel_config.tensor_parallel_size) or 0
    return int(size // (model.get_hidden_size() * model.dtype.itemsize))


class CollectiveOverlap(OverlapFeature):
    name, kind = "collective_overlap", Kind.PASS
    no_layer_reason = "the model has no decoder layer with a tensor-parallel all-reduce"

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        if reason := _get_fixed_collectives_reason(config):
            return reason
        if forced:
            start = settings.OVERLAP_MIN_TOKENS.get() or 2
            requested_start, _ = settings.RANGES.get().get(self.name, (start, None))
            reason = _get_profiling_reason(config, max(start, requested_start), DEFAULT_VARIANT)
            return reason or Tokens(start)
        if reason := _get_default_off_reason(config):
            return f"{reason}; {settings.OVERLAP_MIN_TOKENS.name} turns it on"
        return Tokens(overlap_probe.TOKEN_COUNTS[config.device_config.device_type][0])

    def _create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe]:
        tokens = plan.get_range(self.name)
        if not (stages := overlap_probe.find_stages(model)):
            return
        counts = overlap_probe.list_token_counts(model, tokens)
        create_case = functools.partial(_create_case, model, stages)
        variants = format_variants(_CHUNK_COUNTS[model.device_type])
        yield Probe(_OVERLAP_SHAPE, tokens, counts, create_case, variants)

    def combine_shapes(
        self, config: "VllmConfig", candidate: Tokens, shapes: Sequence[ShapePlan]
    ) -> Selection:
        (shape,) = shapes
        tokens = shape.selection
        assert isinstance(tokens, Tokens)
        return _get_profiling_reason(config, tokens.start, shape.variant) or tokens


def _create_case(
    model: LoadedModel, stages: overlap_probe.Stages, num_tokens: int, variant: str
) -> Case:
    num_chunks = _parse_num_chunks(model.config, variant)
    return overlap_probe.create_case(model, stages, num_tokens, num_chunks)


def _parse_num_chunks(config: "VllmConfig", variant: str) -> int:
    return parse_variant(variant, _CHUNK_COUNTS[config.device_config.device_type])


def get_num_chunks(config: "VllmConfig", plan: KernelPlan) -> int:
    shape_plan = plan.get_shape_plan(CollectiveOverlap.name, _OVERLAP_SHAPE)
    return _parse_num_chunks(config, shape_plan.variant)


def _get_profiling_reason(config: "VllmConfig", start: int, variant: str) -> str | None:
    """On a GPU, vLLM sizes activation memory and the MoE workspace on the largest batch alone."""
    max_tokens = config.scheduler_config.max_num_batched_tokens
    chunk_size = max_tokens // _parse_num_chunks(config, variant)
    if config.device_config.device_type == "cpu" or not chunk_size < start - 1 < max_tokens:
        return None
    return (
        f"vLLM would reserve memory for chunks of {chunk_size} tokens, too little for an unchunked "
        f"step of {start - 1}; raise --max-num-batched-tokens or lower the threshold"
    )


def _get_default_off_reason(config: "VllmConfig") -> str | None:
    parallel = config.parallel_config
    if (
        config.device_config.device_type == "cpu"
        and parallel.local_world_size % parallel.tensor_parallel_size == 0
    ):
        return "on one host the cores that compute also copy the data"
    return None
