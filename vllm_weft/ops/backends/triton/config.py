"""Launch configurations. Upper-case fields are the kernel's constexpr parameters.

`BLOCK_M` counts rows of activations, `BLOCK_N` rows of a weight or of the KV cache, and `BLOCK_K`
elements of the dimension that is reduced.
"""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """None leaves an option at Triton's default."""

    num_warps: int | None = None
    num_stages: int | None = None
    # Names and values of options that only one of Triton's backends has.
    compiler_options: tuple[tuple[str, Any], ...] = ()

    @cached_property
    def kwargs(self) -> dict[str, Any]:
        """The keyword arguments of a launch."""
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        options = dict(fields.pop("compiler_options"))
        return fields | options


@dataclass(frozen=True)
class NormConfig(KernelConfig):
    BLOCK_M: int
    BLOCK_K: int


@dataclass(frozen=True)
class RotaryConfig(KernelConfig):
    BLOCK_M: int


@dataclass(frozen=True)
class GemvConfig(KernelConfig):
    BLOCK_N: int
    BLOCK_K: int
    PREFETCH_BLOCKS: int = 8


@dataclass(frozen=True)
class TensorCoreConfig(KernelConfig):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    NUM_K_SLICES: int


@dataclass(frozen=True)
class SortConfig(KernelConfig):
    BLOCK_SIZE: int


@dataclass(frozen=True)
class GroupedMatmulConfig(KernelConfig):
    """`BLOCK_N` and `BLOCK_K` reach the kernel as the block shape of its TMA descriptor."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    HALVE_LAST_TILE: bool


@dataclass(frozen=True)
class AttentionConfig(KernelConfig):
    NUM_SPLITS: int
    BLOCK_N: int
