"""Runs a model's decode steps as CPU graphs, one for each batch size."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from vllm_weft.log import logger
from vllm_weft.plugin.cpu.graph import CpuGraph

# These look up a layer and the step's metadata in Python, and then call kernels on them.
_INLINED_OPS = (
    "vllm::moe_forward",
    "vllm::moe_forward_shared",
    "vllm::unified_attention_with_output",
    "vllm::unified_kv_cache_update",
    "vllm::unified_mla_attention_with_output",
    "vllm::unified_mla_kv_cache_update",
    "weft::layer_prologue",
)


@dataclass
class _Entry:
    graph: CpuGraph
    signature: list[Any]
    is_verified: bool = False


class CpuGraphWrapper:
    """Stands in for the model in steps that schedule one token for each request.

    A batch size's first step is a warm-up, since vLLM's helpers may compile for it. The second
    records a graph. The third runs both the graph and the model, and the graph is used from then on
    only if their outputs are equal.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._warmed_up_sizes: set[int] = set()
        self._entries: dict[int, _Entry | None] = {}
        self.num_replays = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        num_tokens, signature = inputs["positions"].shape[-1], _get_signature(inputs)
        if num_tokens not in self._warmed_up_sizes:
            self._warmed_up_sizes.add(num_tokens)
            return self._model(**inputs)
        if num_tokens not in self._entries:
            graph = CpuGraph.record(lambda: self._model(**inputs), _INLINED_OPS)
            self._entries[num_tokens] = _Entry(graph, signature)
            if graph.error:
                self._discard_graph(num_tokens, graph.error)
            return graph.output
        if (entry := self._entries[num_tokens]) is None or signature != entry.signature:
            return self._model(**inputs)
        if entry.is_verified:
            self.num_replays += 1
            return entry.graph.replay()
        # The model then writes the same slots of the KV cache again.
        actual, expected = entry.graph.replay().clone(), self._model(**inputs)
        entry.is_verified = torch.equal(actual, expected)
        if not entry.is_verified:
            self._discard_graph(num_tokens, "a replay's output differs from the model's")
        return expected

    def _discard_graph(self, num_tokens: int, reason: str) -> None:
        self._entries[num_tokens] = None
        logger.warning("cpu_graph falls back for num_tokens=%d: %s.", num_tokens, reason)


def _get_signature(inputs: dict[str, Any]) -> list[Any]:
    """The address and layout of each tensor that a step reads, and its other arguments."""
    context = get_forward_context()
    # Layers share their group's metadata and slot mapping.
    metadata = {id(each): each for each in context.attn_metadata.values()}
    slot_mappings = {id(each): each for each in context.slot_mapping.values()}
    fields = (value for each in metadata.values() for value in vars(each).values())
    return [
        (value.data_ptr(), value.shape, value.stride()) if isinstance(value, Tensor) else value
        for value in (*inputs.values(), *slot_mappings.values(), *fields)
    ]
