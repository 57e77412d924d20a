"""Tiles that fit a vector core's 192 KiB unified buffer, and grids that an NPU can launch."""

from collections.abc import Iterator
from functools import cache

from vllm_weft.compat.triton_runtime import has_block_batching
from vllm_weft.ops.backends.triton.config import NormConfig, RotaryConfig
from vllm_weft.ops.backends.triton.launch import next_power_of_2

MAX_PROGRAMS = 65535
# The buffer pads each row to 32 bytes, so short rows take more of it than their element count.
MAX_BLOCK_M = 32
# Elements in a tile. Each has several copies, in fp32 and double-buffered.
_NORM_ELEMENTS = 4096
_ROTARY_ELEMENTS = 2048
# By default triton-ascend compiles different code for larger grids, which no self-test has run.
_OPTIONS = (("block_batching_factor", 1),) if has_block_batching() else ()


def _get_block_m(tile_elements: int, row_elements: int) -> int:
    return max(1, min(tile_elements // row_elements, MAX_BLOCK_M))


@cache
def get_norm_config(hidden_size: int) -> NormConfig:
    block_k = min(next_power_of_2(hidden_size), _NORM_ELEMENTS)
    block_m = _get_block_m(_NORM_ELEMENTS, block_k)
    return NormConfig(BLOCK_M=block_m, BLOCK_K=block_k, compiler_options=_OPTIONS)


@cache
def get_rotary_config(head_size: int) -> RotaryConfig:
    block_m = _get_block_m(_ROTARY_ELEMENTS, next_power_of_2(head_size))
    return RotaryConfig(BLOCK_M=block_m, compiler_options=_OPTIONS)


def split_tokens(num_tokens: int, rows_per_token: int, block_m: int) -> Iterator[slice]:
    """The tokens of each launch. Queries and keys may each end in a partial tile."""
    max_tokens = max((MAX_PROGRAMS - 2) * block_m // rows_per_token, 1)
    # Multiples of 16 keep the pointers' alignment, on which a kernel is specialized.
    step = max_tokens - max_tokens % 16 or max_tokens
    return (slice(start, start + step) for start in range(0, num_tokens, step))
