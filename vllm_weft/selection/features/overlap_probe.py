"""Runs one decoder layer's matmuls and all-reduces on the real link, in token chunks and whole.

The region between two attention calls is a list of stages. Each but the last ends in an all-reduce,
for which the next stage waits. Every matmul has a random input of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from vllm_weft import settings
from vllm_weft.ops import int8_groups
from vllm_weft.ops.async_collectives import ALL_REDUCE, start_collective, wait_collective
from vllm_weft.ops.collectives import get_tp_group
from vllm_weft.ops.route import route
from vllm_weft.ops.token_chunks import merge_chunks, take_chunk
from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.feature import LoadedModel
from vllm_weft.selection.features import probing
from vllm_weft.selection.features.experts import create_routing_inputs
from vllm_weft.selection.overlap import get_unchunked_moe_reason
from vllm_weft.selection.ranges import to_range

# The candidate thresholds.
TOKEN_COUNTS = {"cpu": (128, 256, 512, 1024), "cuda": (512, 1024, 2048, 4096, 8192)}
Stages = Sequence[Sequence[Any]]
# Computes a matmul for a slice of the tokens.
_Matmul = Callable[[slice], Tensor]


def list_token_counts(model: LoadedModel, tokens: Tokens) -> list[int]:
    """The candidate thresholds in `tokens` that a step can reach."""
    max_tokens = model.config.scheduler_config.max_num_batched_tokens
    counts = TOKEN_COUNTS[model.device_type]
    return [count for count in counts if count <= max_tokens and count in to_range(tokens)]


def get_tolerance() -> float:
    """For chunks against a whole step, of which either may send int8."""
    return 0.0 if settings.INT8_MIN_TOKENS.get() is None else int8_groups.TOLERANCE


def find_stages(model: LoadedModel) -> Stages | None:
    """Those of the last decoder layer, since a model's first ones may be dense where it is not."""
    from vllm.model_executor.layers.linear import RowParallelLinear

    for module in model.modules:
        for block in reversed(module) if isinstance(module, nn.ModuleList) else ():
            if any(isinstance(module, RowParallelLinear) for module in block.modules()):
                return _split_stages(model, block)
    return None


def _split_stages(model: LoadedModel, block: nn.Module) -> Stages | None:
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

    stages: list[list[Any]] = [[]]
    for layer in block.modules():
        if isinstance(layer, LinearBase) and any(
            parameter.numel() for parameter in layer.parameters()
        ):
            stages[-1].append(layer)
            if isinstance(layer, RowParallelLinear) and layer.reduce_results:
                stages.append([])
        elif isinstance(layer, MoERunner) and _is_chunked(model, layer):
            stages[-1].append(layer)
            stages.append([])
    if len(stages) == 1:
        return None
    # The projections before attention follow the previous layer's last all-reduce.
    *before_attention, output_projection = stages[0]
    return [[output_projection], *stages[1:-1], stages[-1] + before_attention]


def _is_chunked(model: LoadedModel, runner: Any) -> bool:
    is_modular = not runner.routed_experts.quant_method.is_monolithic
    return is_modular and not get_unchunked_moe_reason(model.config)


def _create_matmul(builder: probing.CaseBuilder, layer: Any) -> _Matmul:
    if not hasattr(layer, "routed_experts"):
        x = builder.randn_per_token(getattr(layer, "input_size_per_partition", layer.input_size))
        return lambda rows: layer.quant_method.apply(layer, x[rows], None)
    x, logits, _ = create_routing_inputs(builder, layer.moe_config)
    weights, ids = route.reference(logits, layer.moe_config.experts_per_token)
    return lambda rows: layer.routed_experts.forward_modular(x[rows], weights[rows], ids[rows])


def create_case(model: LoadedModel, stages: Stages, num_tokens: int, num_chunks: int) -> Case:
    """The outputs are the all-reduces' results."""
    builder, group = probing.CaseBuilder(model, num_tokens), get_tp_group()
    matmuls = [[_create_matmul(builder, layer) for layer in stage] for stage in stages]
    hidden_states = builder.randn_per_token(model.config.model_config.get_hidden_size())
    chunk_size = num_tokens // num_chunks

    def run_whole(index: int = 0) -> list[Tensor]:
        results = []
        for stage in matmuls:
            outputs = [matmul(slice(None)) for matmul in stage]
            if stage is not matmuls[-1]:
                results.append(group.all_reduce(outputs[-1]))
        return results

    def run_chunks(index: int) -> list[Tensor]:
        results: list[Tensor] = []
        pending: list[tuple[Tensor, Tensor]] = []
        for stage in matmuls:
            awaited, pending, reduced = pending, [], []
            for chunk in range(num_chunks):
                if awaited:
                    handle, x = awaited[chunk]
                    reduced.append(wait_collective(handle, x, ALL_REDUCE, group.world_size, [])[0])
                else:  # The pass copies the attention output and the residual.
                    for _ in range(2):
                        take_chunk(hidden_states, 0, chunk, num_chunks, 1, [])
                rows = slice(chunk * chunk_size, (chunk + 1) * chunk_size)
                outputs = [matmul(rows) for matmul in stage]
                if stage is not matmuls[-1]:
                    pending.append((start_collective(outputs[-1], ALL_REDUCE, []), outputs[-1]))
            if reduced:
                results.append(merge_chunks(reduced, 0, num_tokens, 1))
        return results

    return Case(run_chunks, run_whole, run_whole, tolerance=get_tolerance())
