"""Replaying a CPU's decode steps. Each graph is verified as it is recorded, so it has no probe."""

from typing import TYPE_CHECKING

from vllm_weft.ops.paged_attention import paged_attention
from vllm_weft.report.records import Tokens
from vllm_weft.selection.compiler import get_uncompiled_class_reason, get_uncompiled_reason
from vllm_weft.selection.feature import Feature, Kind, LoadedModel
from vllm_weft.selection.features.requirements import MAX_DECODE_TOKENS, get_reference_reason
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class ReplayableAttention:
    """A base with which an attention implementation declares that `cpu_graph` is safe for it.

    A graph is verified by running one step twice, and replays without its layers' Python code.
    """

    def select_kernels(self, config: "VllmConfig", plan: KernelPlan) -> dict[str, Selection]:
        return {CpuGraph.name: plan.selections[CpuGraph.name]}

    def bind_kernels(self, config: "VllmConfig", plan: KernelPlan) -> None:
        """The worker replays the graphs."""


class CpuGraph(Feature):
    name, kind = "cpu_graph", Kind.LAYER
    no_layer_reason = "no layer uses the plugin's CPU attention backend"

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        if config.device_config.device_type != "cpu":
            return "it is for CPUs"
        if reason := get_reference_reason(paged_attention, "cpu"):
            return reason
        if config.parallel_config.world_size_across_dp > 1:
            return "it does not record the collectives of several ranks"
        model = config.model_config
        if model is None or model.runner_type != "generate" or model.is_encoder_decoder:
            return "it is for decoder-only models that generate text"
        if model.is_hybrid or model.is_attention_free:
            return "verifying a graph would advance the recurrent state twice"
        # An uncompiled model's Python code may depend on the values in its tensors.
        return get_uncompiled_reason(config) or Tokens(1, MAX_DECODE_TOKENS)

    def get_model_reason(self, model: LoadedModel) -> str | None:
        from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

        for layer in model.config.compilation_config.static_forward_context.values():
            is_replayable = isinstance(getattr(layer, "impl", None), ReplayableAttention)
            if isinstance(layer, AttentionLayerBase) and not is_replayable:
                return f"{type(layer).__name__} does not declare that its steps can be replayed"
            if getattr(getattr(layer, "router", None), "custom_routing_function", None):
                return "the model's own routing function may depend on the values in its tensors"
        return get_uncompiled_class_reason()
