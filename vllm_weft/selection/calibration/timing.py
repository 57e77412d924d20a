"""Times calls: in a CUDA graph, or by wall clock."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

# Inputs rotate through this many bytes, so that no call finds them in the cache.
ROTATION_BYTES = 256 << 20


def get_num_input_copies(bytes_per_copy: int, max_copies: int = 64) -> int:
    return max(2, min(ROTATION_BYTES // max(bytes_per_copy, 1), max_copies))


_get_capture_stream = functools.cache(torch.cuda.Stream)


def _create_cuda_graph_timer(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # `torch.cuda.graph` would collect garbage each time.
    with torch.cuda.stream(_get_capture_stream()):
        graph.capture_begin()
        try:
            # Retained so that each call writes new memory, as an in-place op on its inputs does.
            results = [call() for call in calls]
        finally:
            graph.capture_end()
    del results

    def sample() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return sample


def synchronize(device: str) -> None:
    torch.get_device_module(device).synchronize()


def _create_wall_clock_timer(
    calls: Sequence[Callable[[], object]], device: str
) -> Callable[[], float]:
    def sample() -> float:
        synchronize(device)
        start = time.perf_counter()
        for call in calls:
            call()
        synchronize(device)
        return time.perf_counter() - start

    return sample


def measure_interleaved_us(
    variants: Mapping[str, Sequence[Callable[[], object]]],
    device: str,
    num_repeats: int,
    *,
    is_captured: bool = True,
    is_warm: bool = False,
) -> dict[str, list[float]]:
    """For each variant and repeat, the mean microseconds of its calls, run back to back.

    On a GPU they replay from a CUDA graph if `is_captured`. `is_warm` means that each variant's
    first call has run already.
    """
    timers = {}
    for name, calls in variants.items():
        if not is_warm:
            calls[0]()
        if device == "cuda" and is_captured:
            timers[name] = _create_cuda_graph_timer(calls)
        else:
            timers[name] = _create_wall_clock_timer(calls, device)
        if len(calls) > 1 or not is_warm:
            timers[name]()
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _, name in itertools.product(range(num_repeats), variants):
        times[name].append(timers[name]() / len(variants[name]) * 1e6)
    del timers
    torch.cuda.empty_cache()  # Releases the CUDA graphs' memory.
    return times


def measure_us(calls: Sequence[Callable[[], object]], device: str, num_repeats: int) -> list[float]:
    return measure_interleaved_us({"": calls}, device, num_repeats)[""]


def measure_median_us(
    calls: Sequence[Callable[[], object]], device: str, num_repeats: int = 7
) -> float:
    return statistics.median(measure_us(calls, device, num_repeats))
