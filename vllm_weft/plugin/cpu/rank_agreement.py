"""Checks at start-up that ranks, which each host configures by itself, run the same collectives."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch.distributed as dist

from vllm_weft import settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def describe_rank(config: "VllmConfig") -> dict[str, object]:
    """The values that decide the order and the sizes of this rank's collectives, by name."""
    values = {
        name: setting.get() for name, setting in settings.ALL.items() if setting.affects_graph
    }
    return {
        "the version of vllm": importlib.metadata.version("vllm"),
        "the version of vllm-weft": importlib.metadata.version("vllm-weft"),
        "--dtype": str(config.model_config.dtype),
        "--max-model-len": config.model_config.max_model_len,
        "--max-num-batched-tokens": config.scheduler_config.max_num_batched_tokens,
        "--max-num-seqs": config.scheduler_config.max_num_seqs,
        "--enable-expert-parallel": config.parallel_config.enable_expert_parallel,
        "the compilation mode (NONE with --enforce-eager, or without g++)": (
            config.compilation_config.mode.name
        ),
        **values,
    }


def check_descriptions_match(descriptions: Sequence[Mapping[str, object]]) -> None:
    for rank, description in enumerate(descriptions):
        for name, expected in descriptions[0].items():
            if (actual := description.get(name)) != expected:
                raise ValueError(
                    f"Hosts disagree on {name}: rank 0 has {expected!r} and rank {rank} has "
                    f"{actual!r}. Give every host the same flags and VLLM_WEFT_* variables."
                )


def check_ranks_agree(config: "VllmConfig") -> None:
    """Raise on every rank if two differ. They would otherwise wait for each other's messages."""
    descriptions: list[dict[str, object]] = [{}] * dist.get_world_size()
    dist.all_gather_object(descriptions, describe_rank(config))
    check_descriptions_match(descriptions)
