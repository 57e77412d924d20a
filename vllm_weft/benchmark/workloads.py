"""Benchmark workloads, and interleaved timing of several engines on them."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from vllm_weft.benchmark.engine import Engine, EngineSpec

# After three rounds, timing stops once an engine exceeds this budget. CPU times vary more.
_CPU_BUDGET_MS, _ACCELERATOR_BUDGET_MS = 5000, 1200
# The largest block size that vLLM selects by default.
_MAX_BLOCK_SIZE = 128
TEMPERATURE, TOP_P = 0.7, 0.9


class Workload(NamedTuple):
    num_requests: int
    input_len: int
    output_len: int
    # Whether tokens are sampled with TEMPERATURE and TOP_P. Otherwise they are greedy.
    is_sampled: bool = False

    @classmethod
    def parse(cls, text: str) -> "Workload":
        match = re.fullmatch(r"\s*(\d+)\s*x\s*(\d+)\s*\+\s*(\d+)\s*(,\s*sampled\s*)?", text.lower())
        if not match or not all(sizes := [int(size) for size in match.groups()[:3]]):
            raise ValueError(
                f"{text!r} is not REQUESTSxPROMPT+NEW, each at least 1, as in 4x128+64 or "
                "4x128+64,sampled"
            )
        num_requests, input_len, output_len = sizes
        return cls(num_requests, input_len, output_len, bool(match[4]))

    @property
    def sampling(self) -> dict[str, float]:
        return (
            {"temperature": TEMPERATURE, "top_p": TOP_P} if self.is_sampled else {"temperature": 0}
        )

    def __str__(self) -> str:
        suffix = ", sampled" if self.is_sampled else ""
        if self.output_len == 1:
            return f"prefill {self.num_requests} x {self.input_len}{suffix}"
        return f"batch {self.num_requests}, {self.input_len} + {self.output_len}{suffix}"


def configure_for_workloads(
    spec: EngineSpec, workloads: Sequence[Workload], *, shares_device: bool
) -> EngineSpec:
    """Size the engine for `workloads`, without prefix caching. The user's flags take precedence."""
    lengths = [workload.input_len + workload.output_len for workload in workloads]
    max_model_len, num_requests = max(lengths), max(workload.num_requests for workload in workloads)
    max_num_tokens = min(
        max(workload.num_requests * workload.input_len for workload in workloads), 8192
    )
    flags = [
        "--skip-tokenizer-init",
        "--no-enable-prefix-caching",
        f"--worker-extension-cls={__package__}.worker_extension.BenchmarkWorkerExtension",
        f"--max-model-len={max_model_len}",
        f"--max-num-seqs={max(num_requests, 8)}",
        f"--max-num-batched-tokens={max(max_num_tokens, num_requests, 256)}",
    ]
    num_blocks = max(
        workload.num_requests * math.ceil(length / _MAX_BLOCK_SIZE)
        for workload, length in zip(workloads, lengths, strict=True)
    )
    num_kv_tokens = (num_blocks + 2) * _MAX_BLOCK_SIZE if shares_device else None
    return replace(spec, flags=flags + spec.flags, num_kv_tokens=num_kv_tokens)


def wait_until_ready(engine: Engine) -> dict[str, float]:
    """Wait for start-up. Returns its duration in `seconds`, and the KV cache's `num_blocks`."""
    status = engine.call("get_status")
    if status["is_dummy"]:
        engine.call("call_worker", "randomize_weights")
    return {"seconds": status["ready_time"] - engine.start_time, "num_blocks": status["num_blocks"]}


def run_interleaved(
    engines: Mapping[str, Engine], workload: Workload, num_rounds: int, device: str
) -> dict[str, list[float]]:
    """Each engine's latency in ms in each round. Interleaving spreads drift over all engines."""
    # A CPU engine busy-waits for a second after its work, which would slow the next engine.
    delay_s = 1.2 if device == "cpu" and len(engines) > 1 else 0
    budget_ms = _CPU_BUDGET_MS if device == "cpu" else _ACCELERATOR_BUDGET_MS
    times: dict[str, list[float]] = {variant: [] for variant in engines}
    warmup = workload._replace(output_len=min(workload.output_len, 4))
    for engine in engines.values():
        engine.call("measure_latency_ms", warmup, -1)
    for round_index in range(num_rounds):
        if round_index >= 3 and max(map(sum, times.values())) > budget_ms:
            break
        for variant in sorted(engines, reverse=bool(round_index % 2)):
            time.sleep(delay_s)
            times[variant].append(
                engines[variant].call("measure_latency_ms", workload, round_index)
            )
    return times
