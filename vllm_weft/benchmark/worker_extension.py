"""Methods that a benchmark adds to vLLM's worker, with or without the plugin."""

import collections
import math
from collections.abc import Callable
from typing import Any

import torch

from vllm_weft.benchmark.roofline import Roofline
from vllm_weft.selection.calibration.timing import ROTATION_BYTES, measure_us

_MATRIX_SIZE = 2048


class BenchmarkWorkerExtension:
    get_model: Callable[[], torch.nn.Module]
    vllm_config: Any

    def randomize_weights(self) -> None:
        """Give the weights a trained model's scale. Large embeddings keep the routing varied."""
        torch.manual_seed(0)
        for name, weight in self.get_model().named_parameters():
            if weight.dim() > 1 and weight.is_floating_point() and weight.itemsize > 1:
                weight.data.normal_(0, 1 if "embed_tokens" in name else 0.01)
            elif name.endswith("norm.weight"):
                weight.data.fill_(1)

    def measure_roofline(self) -> dict[str, float]:
        """The fields of a `Roofline` for this rank's weights and device."""
        model, dtype = self.get_model(), self.vllm_config.model_config.dtype
        sizes: dict[str, float] = collections.defaultdict(float)
        for name, weight in model.named_parameters(remove_duplicate=False):
            if weight.dim() > 1 and "embed" not in name:
                part = (
                    "lm_head" if "lm_head" in name else "expert" if weight.dim() == 3 else "dense"
                )
                sizes[f"{part}_bytes"] += weight.nbytes
                sizes[f"{part}_numel"] += weight.numel()
        for config in filter(None, (getattr(m, "moe_config", None) for m in model.modules())):
            sizes["active_expert_fraction"] = config.experts_per_token / config.num_experts
        device = next(model.parameters()).device.type
        numel = sum(weight.numel() for weight in model.parameters())
        rates = _measure_bytes_per_us(device, numel), _measure_flops_per_us(device, dtype, numel)
        return vars(Roofline(*rates, **sizes))

    def start_trace(self) -> None:
        self.weft_trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.weft_trace.start()

    def stop_trace(self) -> dict[str, list[float]]:
        """Each kernel's launch count and milliseconds. Overlapping time is counted once."""
        torch.cuda.synchronize()
        self.weft_trace.stop()
        profiler: Any = self.weft_trace.profiler
        events = profiler.kineto_results.events()
        intervals = [
            (e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type().name == "CUDA"
        ]
        kernels: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0.0])
        busy_until = 0
        for start, end, name in sorted(intervals):
            kernels[name[:70]][0] += 1
            kernels[name[:70]][1] += max(end - max(start, busy_until), 0) / 1e6
            busy_until = max(busy_until, end)
        return dict(kernels)


def _measure_bytes_per_us(device: str, max_numel: int) -> float:
    """The higher of the read and the read-write bandwidth. A tiny model's weights stay cached."""
    buffer = torch.ones(min(2 * ROTATION_BYTES // 4, max_numel), device=device)
    read_us, read_write_us = (
        min(measure_us([call], device, 3)) for call in (buffer.sum, buffer.neg_)
    )
    return buffer.nbytes / min(read_us, read_write_us / 2)


def _measure_flops_per_us(device: str, dtype: torch.dtype, max_numel: int) -> float:
    """The higher of the matmul rates in `dtype` and in fp32, which is faster on some CPUs."""
    size = min(_MATRIX_SIZE * 2 if device == "cuda" else _MATRIX_SIZE // 2, math.isqrt(max_numel))
    matrices = (torch.ones(size, size, dtype=d, device=device) for d in {dtype, torch.float32})
    return 2 * size**3 / min(min(measure_us([lambda x=x: x @ x.T], device, 3)) for x in matrices)
