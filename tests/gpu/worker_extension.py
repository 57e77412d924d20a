"""Imported by a GPU worker, this records compiles, graph replays, collectives and PDL launches."""

from collections import Counter

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.nvidia.driver import CudaLauncher
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.v1.worker.gpu_worker import Worker

from tests.support.exchange_recorder import ExchangeRecorder
from tests.support.overlap_recorder import OverlapRecorder
from tests.support.simulator import IS_SIMULATED
from vllm_weft.benchmark.worker_extension import BenchmarkWorkerExtension
from vllm_weft.ops.backends.triton.launch import Kernel

counts = Counter()
# Calls of the patched methods, as far as they matter to the order of launches.
state = {"kernel": None, "follows_collective": False}


def call_before(owner, name, record):
    method = getattr(owner, name)

    def wrapper(self, *args, **kwargs):
        record(self)
        return method(self, *args, **kwargs)

    setattr(owner, name, wrapper)


def record_collective(communicator):
    state["follows_collective"] = True


def record_reduce_scatter(communicator):
    # With data parallelism, vLLM's own expert dispatch reduce-scatters over four ranks.
    if communicator.world_size == 2 and torch.cuda.is_current_stream_capturing():
        counts["num_captured_reduce_scatters"] += 1


def record_launch(launcher):
    if state["kernel"] and torch.cuda.is_current_stream_capturing():
        counts["num_captured_pdl_launches"] += launcher.launch_pdl
    if state["kernel"] and state["follows_collective"]:
        counts["num_launches_after_collectives"] += 1
        counts["num_pdl_launches_after_collectives"] += launcher.launch_pdl
    state["follows_collective"] = False


def launch_kernel(kernel, *args, call=Kernel.__call__, **kwargs):
    state["kernel"] = kernel
    call(kernel, *args, **kwargs)
    state["kernel"] = None
    compiled_kernels[kernel.jit.__name__] = len(kernel._loaded)


def profile_memory(worker, profile=Worker.determine_available_memory):
    """The KV cache gets the memory that this peak leaves."""
    torch.cuda.reset_peak_memory_stats()
    available_bytes = profile(worker)
    state["peak_bytes"] = torch.cuda.max_memory_allocated()
    return available_bytes


if IS_SIMULATED:  # Inductor would take minutes to choose among block sizes.
    CachingAutotuner.bench = lambda *args, **kwargs: 1.0
compiled_kernels = {}
Worker.determine_available_memory = profile_memory
Kernel.__call__ = launch_kernel
call_before(CudaLauncher, "__call__", record_launch)
call_before(torch.cuda.CUDAGraph, "replay", lambda _: counts.update(["num_replays"]))
call_before(PyNcclCommunicator, "reduce_scatter", record_reduce_scatter)
for name in (
    "all_reduce",
    "all_gather",
    "all_gatherv",
    "reduce_scatter",
    "reduce_scatterv",
    "recv",
):
    call_before(PyNcclCommunicator, name, record_collective)


class GpuTestExtension(BenchmarkWorkerExtension, OverlapRecorder, ExchangeRecorder):
    def mark_start_of_serving(self):
        counts["num_replays"] = 0
        self.weft_compiled_at_start = dict(compiled_kernels)

    def get_launch_record(self):
        new_kernels = compiled_kernels.items() - self.weft_compiled_at_start.items()
        return dict(counts) | {"compiled_while_serving": sorted(name for name, _ in new_kernels)}

    def get_profiled_peak_bytes(self):
        return state["peak_bytes"]

    def read_first_kv_cache(self):
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        cache = next(layer.kv_cache for layer in layers if hasattr(layer, "impl")).cpu()
        return (cache.view(torch.float8_e4m3fn) if cache.element_size() == 1 else cache).float()
