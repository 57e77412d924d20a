"""What the overlap tests run on each rank."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch
from vllm.distributed import get_tp_group

from tests.compilation.sharded import Result, SplitFunction, compare_with_original
from tests.support.graphs import RewrittenFunction
from vllm_weft.compilation.memory.peak import estimate_peak
from vllm_weft.compilation.passes.collective_overlap import overlap_collectives
from vllm_weft.compilation.passes.sequence_parallel import shard_by_token
from vllm_weft.ops import async_collectives

NUM_ESTIMATED_TOKENS = 1200
_EVENTS = {"mm": "M", "addmm": "M", "start_collective": "S", "wait_collective": "W"}


@dataclass
class OverlapResult(Result):
    # For each graph, its matmuls (M), starts (S) and waits (W), in order.
    schedules: list[str]
    # For each graph, the estimated peak before and after the overlap.
    peaks: list[tuple[int, int]]


def get_schedule(graph: torch.fx.Graph) -> str:
    names = (getattr(node.target, "__name__", "").partition(".")[0] for node in graph.nodes)
    return "".join(_EVENTS.get(name, "") for name in names)


@contextlib.contextmanager
def disable_shared_memory():
    """Collectives then go through gloo, where they are asynchronous."""
    with mock.patch.object(get_tp_group().device_communicator, "segment", None):
        yield


def check_overlap(
    model, *, num_chunks=2, sharded=False, split=False, static_num_tokens=None, shared_memory=False
) -> OverlapResult:
    """Overlap `model(layers, x, extra)`, and compare it with the original at each token count."""
    tp_size, schedules, peaks = get_tp_group().world_size, [], []

    def rewrite(graph):
        if sharded:
            shard_by_token(graph, tp_size, is_full_graph=not split, fuse_norms=False)
        peak_before = estimate_peak(graph, NUM_ESTIMATED_TOKENS)
        outcome = overlap_collectives(graph, tp_size, num_chunks)
        schedules.append(get_schedule(graph))
        peaks.append((peak_before, estimate_peak(graph, NUM_ESTIMATED_TOKENS)))
        return outcome

    compiled = SplitFunction(False, rewrite, sharded) if split else RewrittenFunction(rewrite)
    with contextlib.nullcontext() if shared_memory else disable_shared_memory():
        result = compare_with_original(model, compiled, static_num_tokens)
    assert not async_collectives._pending
    return OverlapResult(**vars(result), schedules=schedules, peaks=peaks)
