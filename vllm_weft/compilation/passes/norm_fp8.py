"""Fuses an RMSNorm with the dynamic FP8 quantization after it."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from vllm_weft.compat.vllm_ops import PER_GROUP_FP8_QUANT, PER_TOKEN_FP8_QUANT
from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.compilation.fusion import aten as find
from vllm_weft.compilation.fusion.expressions import CAST, match_function_input
from vllm_weft.compilation.graphs import get_fake_value, insert_call
from vllm_weft.ops.rms_norm_fp8 import FP8, FP8_MAX, MIN_SCALE, get_unsupported_shape_reason
from vllm_weft.selection.features.providers import describe_norm

_TMA_ALIGNMENT = 4
_PER_TOKEN = 0, 0, False, MIN_SCALE


@dataclass
class _QuantizationMatch:
    source: Any
    # The nodes of the FP8 values and of their scales.
    results: tuple[Any, Any]
    # The fused op's arguments from `group` on.
    options: tuple[Any, ...]
    unsupported_reason: str | None = None


def _find_quantization_ops(graph: fx.Graph) -> Iterator[_QuantizationMatch]:
    functional = torch.ops.higher_order.auto_functionalized
    for node in graph.find_nodes(op="call_function", target=functional):
        name, kwargs = node.args[0].name(), node.kwargs
        results = find.get_output(node, 1), find.get_output(node, 2)
        if name == PER_TOKEN_FP8_QUANT:
            reason = "scale_ub is not supported" if kwargs["scale_ub"] is not None else None
            yield _QuantizationMatch(kwargs["input"], results, _PER_TOKEN, reason)
        elif name == PER_GROUP_FP8_QUANT:
            is_column_major, is_tma_aligned = (
                kwargs["dummy_is_scale_transposed"],
                kwargs["dummy_is_tma_aligned"],
            )
            alignment = (_TMA_ALIGNMENT if is_tma_aligned else 1) if is_column_major else 0
            options = (
                kwargs["group_size"],
                alignment,
                kwargs["scale_ue8m0"],
                kwargs["eps"] / FP8_MAX,
            )
            is_full_range = (kwargs["fp8_min"], kwargs["fp8_max"]) == (-FP8_MAX, FP8_MAX)
            reason = None if is_full_range else "fp8_min and fp8_max are not the limits of FP8"
            yield _QuantizationMatch(kwargs["input"], results, options, reason)


def _compute_token_scale(x: Tensor) -> Tensor:
    return (x.abs().amax(dim=-1).unsqueeze(-1) / FP8_MAX).clamp(min=MIN_SCALE)


def _quantize_per_token(x: Tensor) -> Tensor:
    return (x * _compute_token_scale(x).reciprocal()).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def _find_decomposed_quantization(graph: fx.Graph) -> Iterator[_QuantizationMatch]:
    """Per-token quantization in PyTorch, which vLLM leaves to Inductor by default."""
    for node in graph.find_nodes(op="call_function", target=CAST):
        if source := match_function_input(_quantize_per_token, node):
            scale = node
            while match_function_input(_compute_token_scale, scale) is not source:
                scale = scale.all_input_nodes[-1]
            yield _QuantizationMatch(source, (node, scale), _PER_TOKEN)


class NormFp8(Pass):
    name = "norm_fp8"
    stage = Stage.BEFORE_VLLM  # vLLM would put its own, slower, fused kernel there.
    order = 10
    is_fusion = True
    no_match = "the graph has no dynamic FP8 quantization by token or by group"

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        outcome = Outcome()
        for match in [*_find_quantization_ops(graph), *_find_decomposed_quantization(graph)]:
            norm = find.match_norm(match.source)
            if reason := match.unsupported_reason or self._get_unsupported_reason(match, norm):
                outcome.leave(reason)
                continue
            assert norm is not None
            row = get_fake_value(norm.x)
            outcome.fuse(tokens, launches=1, bytes_per_token=2 * row.shape[-1] * row.element_size())
            with graph.inserting_before(norm.insertion_point):
                inputs = find.flatten_to_2d(norm.x), find.flatten_to_2d(norm.residual)
                op = torch.ops.weft.add_rms_norm_fp8.default
                fused = insert_call(graph, op, *inputs, norm.gamma, norm.epsilon, *match.options)
                for index, old in enumerate((*match.results, norm.residual_out)):
                    if old is not None:
                        find.replace_uses(old, insert_call(graph, operator.getitem, fused, index))
        graph.eliminate_dead_code()
        return outcome

    def _get_unsupported_reason(
        self, match: _QuantizationMatch, norm: find.Norm | None
    ) -> str | None:
        if norm is None:
            return "no norm comes directly before it"
        if None in match.results or not find.is_used_only_by(norm.normed, list(match.results)):
            return "the norm's output has other users"
        source, (quantized, scales) = get_fake_value((match.source, match.results))
        if (quantized.dtype, scales.dtype) != (FP8, torch.float32) or str(quantized.shape) != str(
            source.shape
        ):
            return "its output is padded, or of other dtypes"
        inputs = (find.skip_reshapes(operand) for operand in (norm.x, norm.residual))
        follows_all_reduce = any(find.is_call(x, torch.ops.vllm.all_reduce.default) for x in inputs)
        if follows_all_reduce and self.config.compilation_config.pass_config.fuse_allreduce_rms:
            return "vLLM fuses the norm with the all-reduce before it"
        supported = get_unsupported_shape_reason(source.shape[-1], match.options[0]) or Tokens()
        shape = describe_norm(source.shape[-1])
        selection = self.kernel_plan.select_for_layer(self.name, shape, supported)
        return selection if isinstance(selection, str) else None
