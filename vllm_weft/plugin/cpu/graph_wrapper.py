"""Runs a model's decode steps as CPU graphs, one for each batch size."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.sequence import IntermediateTensors

from vllm_weft.compat.torch_library import tree_leaves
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
    """Stands in for a module that vLLM has compiled, in steps that only decode.

    vLLM runs none of such a module's Python after tracing it, so a replay skips none that has an
    effect. The code around the module still runs.

    A batch size's first step is a warm-up, since vLLM's helpers may compile for it. The second
    records a graph. The third runs both the graph and the module, and the graph is used from then
    on only if their outputs are equal.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._warmed_up_sizes: set[int] = set()
        self._entries: dict[int, _Entry | None] = {}
        self.num_replays = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = get_forward_context()
        num_tokens, inputs = context.batch_descriptor.num_tokens, _flatten_inputs(args, kwargs)
        signature = _get_signature(inputs, context)
        if num_tokens not in self._warmed_up_sizes:
            self._warmed_up_sizes.add(num_tokens)
            return self._module(*args, **kwargs)
        if num_tokens not in self._entries:
            graph = CpuGraph.record(lambda: self._module(*args, **kwargs), _INLINED_OPS)
            self._entries[num_tokens] = _Entry(graph, signature)
            if graph.error:
                self._discard_graph(num_tokens, graph.error)
            return graph.output
        if (entry := self._entries[num_tokens]) is None:
            return self._module(*args, **kwargs)
        if signature != entry.signature:
            if not entry.is_verified:
                self._discard_graph(num_tokens, "the model's inputs change their address")
            return self._module(*args, **kwargs)
        if entry.is_verified:
            self.num_replays += 1
            return entry.graph.replay()
        # The KV cache needs no copy: the module then writes the same slots again.
        with _restore_on_exit([*inputs, *self._module.buffers()]):
            actual = [output.clone() for output in tree_leaves(entry.graph.replay())]
        expected = self._module(*args, **kwargs)
        entry.is_verified = all(map(torch.equal, actual, tree_leaves(expected)))
        if not entry.is_verified:
            self._discard_graph(num_tokens, "a replay's output differs from the model's")
        return expected

    def _discard_graph(self, num_tokens: int, reason: str) -> None:
        self._entries[num_tokens] = None
        logger.warning("cpu_graph falls back for num_tokens=%d: %s.", num_tokens, reason)


class ModelGraphs:
    """The wrappers of the compiled decoders in a model runner's model."""

    def __init__(self, runner: Any) -> None:
        self._wrappers = [
            (vars(owner), name, CpuGraphWrapper(module))
            for owner, name, module in _find_compiled_decoders(runner, "model", runner.model)
        ]

    @property
    def num_replays(self) -> int:
        return sum(wrapper.num_replays for _, _, wrapper in self._wrappers)

    @contextlib.contextmanager
    def install_wrappers(self) -> Iterator[None]:
        """For one step: the runner has no hook, and its other users need the modules themselves.

        An instance attribute takes precedence over a submodule of the same name.
        """
        originals = [attributes.get(name) for attributes, name, _ in self._wrappers]
        for attributes, name, wrapper in self._wrappers:
            attributes[name] = wrapper
        try:
            yield
        finally:
            for (attributes, name, _), original in zip(self._wrappers, originals, strict=True):
                del attributes[name]
                if original is not None:
                    attributes[name] = original


def _find_compiled_decoders(
    owner: Any, name: str, module: nn.Module
) -> Iterator[tuple[Any, str, nn.Module]]:
    """The outermost compiled modules that have an attention layer, as attributes of their owner."""
    if not isinstance(module, TorchCompileWithNoGuardsWrapper) or module.do_not_compile:
        for child_name, child in module.named_children():
            yield from _find_compiled_decoders(module, child_name, child)
    elif any(isinstance(layer, AttentionLayerBase) for layer in module.modules()):
        yield owner, name, module


def _flatten_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    inputs: list[Any] = []
    for value in (*args, *kwargs, *kwargs.values()):
        if isinstance(value, IntermediateTensors):
            value = value.tensors
        inputs += tree_leaves(value) if isinstance(value, dict | list | tuple) else [value]
    return inputs


def _get_signature(inputs: list[Any], context: Any) -> list[Any]:
    """The address and layout of each tensor that a step reads, and its other arguments."""
    # Layers share their group's metadata and slot mapping.
    metadata = {
        id(layer_metadata): layer_metadata for layer_metadata in context.attn_metadata.values()
    }
    slot_mappings = {
        id(slot_mapping): slot_mapping for slot_mapping in context.slot_mapping.values()
    }
    fields = (
        value for layer_metadata in metadata.values() for value in vars(layer_metadata).values()
    )
    return [
        (value.data_ptr(), value.shape, value.stride()) if isinstance(value, Tensor) else value
        for value in (*inputs, *slot_mappings.values(), *fields)
    ]


@contextlib.contextmanager
def _restore_on_exit(values: list[Any]) -> Iterator[None]:
    """Undo writes to the tensors among `values`, such as a model's scaling of `inputs_embeds`."""
    copies = [(value, value.clone()) for value in values if isinstance(value, Tensor)]
    yield
    for tensor, copy in copies:
        if not torch.allclose(tensor, copy, rtol=0, atol=0, equal_nan=True):
            tensor.copy_(copy)
