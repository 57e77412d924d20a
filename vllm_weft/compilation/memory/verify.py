"""Runs a graph on real tensors, and compares its live bytes with the estimate."""

import operator
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from vllm_weft.compat.fx_tracing import disable_tracing_modes
from vllm_weft.compat.fx_values import unwrap_script_object
from vllm_weft.compilation.graphs import get_fake_value, get_tensors
from vllm_weft.compilation.memory.peak import BufferTracker, evaluate_size


@dataclass
class VerificationResult:
    measured_peak: int
    # Describes the first node at which the estimate and the measurement differ.
    first_error: str | None


def verify_peak(graph: fx.Graph, num_tokens: int, owner: Any = None) -> VerificationResult:
    """Run `graph` on zeros. `owner` is the module that holds its constants.

    Neither value includes memory that an op allocates and frees internally.
    """
    buffers = BufferTracker(graph, num_tokens)
    estimates = buffers.get_live_bytes(list(graph.nodes))
    with disable_tracing_modes(), torch.no_grad():
        measurements = [
            buffers.input_bytes + size for size in _measure_live_bytes(graph, num_tokens, owner)
        ]
    errors = (
        f"at {node.name} the estimate is {estimate} bytes, but {measured} are live"
        for node, estimate, measured in zip(graph.nodes, estimates, measurements, strict=True)
        if estimate != measured
    )
    return VerificationResult(max(measurements), next(errors, None))


def _measure_live_bytes(graph: fx.Graph, num_tokens: int, owner: Any) -> list[int]:
    """For each node, the bytes that the graph has allocated and not yet freed."""
    values: dict[fx.Node, Any] = {}
    inputs: list[Any] = []
    sizes: dict[StorageWeakRef, int] = {}
    user_counts = Counter({node: len(node.users) for node in graph.nodes})
    profile = []
    for node in graph.nodes:
        values[node] = _run_node(node, values, num_tokens, owner)
        is_input = not node.op.startswith("call")
        inputs += [values[node]] * is_input
        for key, size in _get_storage_sizes(values[node]).items():
            sizes.setdefault(key, 0 if is_input else size)
        sizes = {key: size for key, size in sizes.items() if not key.expired()}
        profile.append(sum(sizes.values()))
        user_counts.subtract(node.all_input_nodes)
        for item in (*node.all_input_nodes, node):
            if not user_counts[item]:
                del values[item]
    return profile


def _get_storage_sizes(result: Any) -> dict[StorageWeakRef, int]:
    storages = (tensor.untyped_storage() for tensor in get_tensors(result))
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def _run_node(node: fx.Node, values: dict[fx.Node, Any], num_tokens: int, owner: Any) -> Any:
    if node.op == "placeholder":
        return _create_real_input(get_fake_value(node), num_tokens)
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(owner)
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs) if callable(node.target) else None


def _create_real_input(fake: Any, num_tokens: int) -> Any:
    if isinstance(fake, Tensor):
        shape, strides = (
            [evaluate_size(n, num_tokens) for n in item] for item in (fake.shape, fake.stride())
        )
        return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device).zero_()
    if isinstance(fake, SymInt):
        return evaluate_size(fake, num_tokens)
    return unwrap_script_object(fake)
