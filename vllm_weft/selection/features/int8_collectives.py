"""Sending hidden states between ranks as int8. It changes results, so only a setting enables it."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm_weft import settings
from vllm_weft.ops import int8_collectives
from vllm_weft.ops.int8_groups import quantize_int8, requantize_int8_sum, sum_int8
from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.feature import Feature, Kind, LoadedModel, Probe
from vllm_weft.selection.features import probing
from vllm_weft.selection.features.requirements import get_batch_invariance_reason
from vllm_weft.selection.plan import KernelPlan, get_plan
from vllm_weft.selection.ranges import Selection, to_range

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_NUM_CHECKED_TOKENS, _NUM_CHECKED_TERMS = 5, 2


class Int8Collectives(Feature):
    name, kind, is_per_layer = "int8_collectives", Kind.LAYER, False
    ops = quantize_int8, sum_int8, requantize_int8_sum

    def is_forced(self) -> bool:
        return settings.INT8_MIN_TOKENS.get() is not None

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        parallel = config.parallel_config
        if parallel.tensor_parallel_size * parallel.data_parallel_size == 1:
            return "there is one tensor-parallel and one data-parallel rank"
        if config.device_config.device_type not in ("cpu", "cuda"):
            return "it is for CPUs and NVIDIA GPUs"
        if (start := settings.INT8_MIN_TOKENS.get()) is None:
            return f"it changes results; {settings.INT8_MIN_TOKENS.name} turns it on"
        if parallel.enable_elastic_ep:  # Its groups accept only vLLM's own communicator class.
            return "enable_elastic_ep=True is not supported"
        if parallel.use_ubatching:
            return "microbatching overlaps its work with vLLM's own collectives"
        return get_batch_invariance_reason() or Tokens(start)

    def get_model_reason(self, model: LoadedModel) -> str | None:
        from vllm.distributed import get_dp_group, get_tp_group

        groups = [group for group in (get_tp_group(), get_dp_group()) if group.world_size > 1]
        if any(int8_collectives.is_supported(group.device_communicator) for group in groups):
            return None
        if model.device_type == "cpu":
            return "the ranks share memory, where quantizing costs more than it saves"
        return "vLLM does not use NCCL directly"

    def create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe]:
        hidden_size = model.config.model_config.get_hidden_size()
        create_case = functools.partial(_create_case, model, hidden_size)
        tokens = plan.get_range(self.name)
        yield Probe(f"hidden_size={hidden_size}", tokens, [_NUM_CHECKED_TOKENS], create_case)


def needs_int8_communicator() -> bool:
    return (plan := get_plan()) is not None and plan.is_enabled(Int8Collectives.name)


def bind_collectives(config: "VllmConfig", plan: KernelPlan) -> None:
    token_counts = to_range(plan.selections[Int8Collectives.name])
    hidden_size = config.model_config.get_hidden_size() if token_counts else 0
    int8_collectives.configure(token_counts, hidden_size)


def _create_case(model: LoadedModel, hidden_size: int, num_tokens: int, variant: str) -> Case:
    builder = probing.CaseBuilder(model, num_tokens)
    x = builder.randn(num_tokens * _NUM_CHECKED_TERMS, hidden_size)

    def run(quantize: Any, add: Any, requantize: Any) -> Any:
        terms = [tensor.unflatten(0, (num_tokens, -1)) for tensor in quantize(x)]
        return terms, add(*terms, x.dtype), requantize(*terms)

    references = [op.reference for op in Int8Collectives.ops]
    return Case(lambda index: run(*Int8Collectives.ops), lambda: run(*references))
