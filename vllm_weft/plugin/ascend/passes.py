"""Variants of the passes for vllm-ascend's compiler, which runs a graph node by node, in order."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import TypeAdapter
from torch import fx

from vllm_weft.compilation.base import Outcome, Pass, Tokens
from vllm_weft.compilation.memory.in_place import restore_in_place
from vllm_weft.compilation.passes.collective_overlap import CollectiveOverlap
from vllm_weft.compilation.passes.in_place import InPlace
from vllm_weft.compilation.passes.memory_order import MemoryOrder
from vllm_weft.compilation.passes.peak_memory import PeakMemory
from vllm_weft.compilation.passes.sequence_parallel import SequenceParallel
from vllm_weft.selection.ranges import Selection, disable_range

if TYPE_CHECKING:
    from vllm.config import VllmConfig

NO_KERNEL_REASON = "it has no kernel for Ascend"
# Parts of the names of the ops with which vllm-ascend shards tokens itself.
_SHARDING = (
    "reduce_scatter",
    "ascend_sp_shard",
    "ascend_moe_forward_shared_sp",
    "agmm_with_residual",
    "maybe_pad_and_reduce",
    "maybe_all_gather_and_maybe_unpad",
    "pcp_scatter_tokens",
)
# Whether these reduce anything depends on the MoE dispatch, which is chosen at each step.
_MAYBE_REDUCING = ("maybe_all_reduce_tensor_model_parallel", "maybe_all_reduce_shared_expert")


def _find_calls(module: fx.GraphModule, parts: tuple[str, ...]) -> list[str]:
    """The names of the graph's calls that contain any of `parts`."""
    calls = (node.target for node in module.graph.nodes if node.op.startswith("call"))
    names = (str(getattr(target, "__name__", target)).partition(".")[0] for target in calls)
    return [name for name in names if any(part in name for part in parts)]


class _SingleStreamPass(Pass):
    """Decides on the full graph whether the pass skips all of its subgraphs."""

    unsupported_reason: str | None = None

    def get_unsupported_reason(self, full_graph: fx.GraphModule) -> str | None:
        annotated = any(
            node.meta.get("custom", {}).get("stream") for node in full_graph.graph.nodes
        )
        if annotated or _find_calls(full_graph, ("stream", "_event", "scope_enter")):
            return "the graph runs on several streams, whose order it cannot see"
        return None

    def plan(self, full_graph: fx.GraphModule) -> None:
        self.unsupported_reason = self.get_unsupported_reason(full_graph)
        if not self.unsupported_reason:
            super().plan(full_graph)

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        if not self.unsupported_reason:
            return self.apply(graph, tokens)
        outcome = Outcome()
        outcome.leave(self.unsupported_reason)
        return outcome

    def apply(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        return super().rewrite(graph, tokens)


class AscendSequenceParallel(_SingleStreamPass, SequenceParallel):
    def get_unsupported_reason(self, full_graph: fx.GraphModule) -> str | None:
        if found := _find_calls(full_graph, _SHARDING):
            return f"vllm-ascend has sharded the graph already, with {found[0]}"
        return super().get_unsupported_reason(full_graph)

    def adapt(self, subgraph: fx.GraphModule) -> fx.GraphModule:
        self.conditional_all_reduces = _find_calls(subgraph, _MAYBE_REDUCING)
        return super().adapt(subgraph)

    def apply(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        outcome = super().apply(graph, tokens)
        for name in self.conditional_all_reduces:
            outcome.leave(f"{name} is no all-reduce under all-to-all dispatch")
        return outcome


def get_option(config: "VllmConfig", section: str, name: str, default: bool) -> bool:
    """One of vllm-ascend's boolean options, parsed as it parses them."""
    options = (config.additional_config or {}).get(section) or {}
    return TypeAdapter(bool).validate_python(options.get(name, default))


class AscendInPlace(_SingleStreamPass, InPlace):
    def apply(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        return restore_in_place(graph)


class AscendMemoryOrder(_SingleStreamPass, MemoryOrder):
    pass


_VARIANTS: dict[type[Pass], type[Pass]] = {
    SequenceParallel: AscendSequenceParallel,
    InPlace: AscendInPlace,
    MemoryOrder: AscendMemoryOrder,
}


def adapt_pass(pass_class: type[Pass]) -> type[Pass]:
    return _VARIANTS.get(pass_class, pass_class)


def adapt_selection(name: str, config: "VllmConfig", select: Callable[[], Selection]) -> Selection:
    """An allow-list: any other pass, an extension's included, is off."""
    if name == MemoryOrder.name:  # There is no Inductor to order the nodes.
        return Tokens()
    if name == CollectiveOverlap.name:
        return "it has no asynchronous collectives for HCCL"
    if name not in (SequenceParallel.name, InPlace.name, PeakMemory.name):
        return NO_KERNEL_REASON
    is_quantized = get_option(config, "quantized_all_reduce_config", "enable", False)
    is_conflict = is_quantized and name == SequenceParallel.name
    reason = "it would replace vllm-ascend's quantized all-reduce" if is_conflict else None
    return disable_range(select(), reason)
