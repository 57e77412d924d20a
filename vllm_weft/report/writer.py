"""Writes one JSON line for each rank, range and pass, and logs the start-up line."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from vllm_weft import settings
from vllm_weft.log import log_errors, logger
from vllm_weft.report.records import ReportRecord
from vllm_weft.report.summary import summarize_records

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@dataclass
class WorkerStatus:
    """What this process has reported since it loaded its model."""

    version: str = ""
    platform: str = ""
    # What runs outside the passes and layer kernels, in words.
    kernels: str = ""
    records: list[ReportRecord] = field(default_factory=list)
    # What calibration measured, by feature, layer shape and token count.
    speedups: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)


status = WorkerStatus()


def write_records(
    config: "VllmConfig",
    records: list[ReportRecord],
    *,
    model: str,
    cached: bool,
    is_final: bool = True,
) -> None:
    """`is_final` is false if more records of `model` follow, so that it logs only one line."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    dp_rank = config.parallel_config.data_parallel_index
    header = {"rank": rank, "dp_rank": dp_rank, "model": model, "cached": cached}
    records = [header | record for record in records]
    for record in records:
        if speedups := status.speedups.get(record["pass"]):
            record["speedups"] = speedups
    status.records += records
    if path := settings.REPORT.get():
        # One appending write, so that the lines of several ranks never interleave.
        with path.open("ab", buffering=0) as file:
            file.write("".join(f"{json.dumps(record)}\n" for record in records).encode())
    if is_final and not rank:
        with log_errors("log its status"):
            logger.info("%s", _format_status(model))


def _format_status(model: str) -> str:
    features = summarize_records(record for record in status.records if record["model"] == model)
    active = [
        f"{feature.label} for {feature.format_ranges()}" for feature in features if feature.ranges
    ]
    parts = [
        f"vllm-weft {status.version} on {status.platform}",
        f"Kernels: {status.kernels}",
        f"Active: {', '.join(active) or 'no pass or layer kernel'}",
    ]
    if labels := [feature.label for feature in features if feature.is_unknown]:
        parts.append(f"Not recorded in the compile cache: {', '.join(labels)}")
    if labels := [feature.label for feature in features if feature.fallbacks]:
        parts.append(f"With fallbacks to vLLM: {', '.join(labels)}")
    return ". ".join([*parts, "`vllm-weft explain` gives the reasons."])
