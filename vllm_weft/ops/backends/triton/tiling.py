"""Chooses launch configurations by shape and GPU. `benchmarks/tiling.py` times the alternatives."""

from functools import cache

from torch import Tensor

from vllm_weft.ops.backends.triton.config import (
    AttentionConfig,
    GemvConfig,
    GroupedMatmulConfig,
    NormConfig,
    RotaryConfig,
    SortConfig,
    TensorCoreConfig,
)
from vllm_weft.ops.backends.triton.launch import (
    cdiv,
    get_num_sms,
    get_shared_memory_bytes,
    next_power_of_2,
)

# The GEMV kernel reads the weight once for each token, from L2, up to this many bytes in total.
MAX_GEMV_BYTES = 8 << 20
# Longer weight rows do not fit the registers of the GEMV kernel.
MAX_GEMV_IN_FEATURES = 16384
MIN_TENSOR_CORE_BLOCK_M = 8
# The alternatives that calibration times: BLOCK_N, the bytes of BLOCK_K and the pipeline's stages.
TENSOR_CORE_VARIANTS = {"deep pipeline": (16, 512, 6), "32 rows": (32, 1024, 3)}
# Its choice for each weight shape.
_tensor_core_choices: dict[tuple[int, int], tuple[int, int, int] | None] = {}
# What one warp loads in one instruction, and the most weights that a thread holds without spilling.
_WARP_ELEMENTS = 256
_THREAD_ELEMENTS = 256


def _clamp(value: int, minimum: int, maximum: int) -> int:
    return max(minimum, min(value, maximum))


def _prev_power_of_2(n: int) -> int:
    return next_power_of_2(n + 1) // 2


def _get_num_stages(max_stages: int, stage_bytes: int) -> int:
    return _clamp(get_shared_memory_bytes() // stage_bytes, 1, max_stages)


@cache
def get_norm_config(hidden_size: int, num_partials: int) -> NormConfig:
    block_k = next_power_of_2(hidden_size) if hidden_size <= 16384 else 8192
    # Lanes past hidden_size idle, so a size just over a power of two keeps the smaller warp count.
    elements = min(block_k, _prev_power_of_2(hidden_size)) // (1 if hidden_size == block_k else 2)
    num_warps = max(_clamp(elements * num_partials // 512, 4, 16), block_k // 2048)
    return NormConfig(BLOCK_M=max(1024 // block_k, 1), BLOCK_K=block_k, num_warps=num_warps)


@cache
def get_rotary_config(head_size: int) -> RotaryConfig:
    return RotaryConfig(BLOCK_M=max(2048 // next_power_of_2(head_size), 1), num_warps=4)


def _make_gemv_config(block_n: int, in_features: int, min_warps: int) -> GemvConfig:
    """The warps split the K dimension, and are enough to hold `block_n` rows in registers."""
    num_warps = next_power_of_2(cdiv(block_n * in_features, 32 * _THREAD_ELEMENTS))
    max_block_k = _clamp(num_warps, min_warps, 8) * _WARP_ELEMENTS
    block_k = _clamp(next_power_of_2(in_features), 8, max_block_k)
    return GemvConfig(BLOCK_N=block_n, BLOCK_K=block_k, num_warps=cdiv(block_k, _WARP_ELEMENTS))


@cache
def get_gemv_config(out_features: int, in_features: int) -> GemvConfig:
    """A weight that fits the GPU's registers loads in one wave, with a few programs on each SM."""
    num_sms = get_num_sms()
    if out_features < 2 * num_sms:
        return _make_gemv_config(2, in_features, 8)
    fits_one_wave = out_features * in_features <= num_sms * 100_000
    max_block_n = _prev_power_of_2((32768 if fits_one_wave else 16384) // in_features)
    block_n = _clamp(min(_prev_power_of_2(out_features * 10 // (19 * num_sms)), max_block_n), 2, 16)
    return _make_gemv_config(block_n, in_features, 2 if in_features <= 1024 else 4)


def is_gemv(num_tokens: int, weight: Tensor) -> bool:
    """Whether a projection runs on the GEMV kernel, and not on the tensor cores."""
    is_one_row = num_tokens == 1 and weight.shape[1] <= MAX_GEMV_IN_FEATURES
    return is_one_row or num_tokens * weight.nbytes <= MAX_GEMV_BYTES


def set_tensor_core_variant(out_features: int, in_features: int, variant: str) -> None:
    """Any name that is not in `TENSOR_CORE_VARIANTS` restores the default."""
    _tensor_core_choices[out_features, in_features] = TENSOR_CORE_VARIANTS.get(variant)
    get_tensor_core_config.cache_clear()


@cache
def get_tensor_core_config(
    out_features: int, in_features: int, num_tokens: int, element_size: int
) -> TensorCoreConfig:
    """With one program on an SM, a deep pipeline; with more, shallow ones that share the SM."""
    block_m = max(next_power_of_2(num_tokens), MIN_TENSOR_CORE_BLOCK_M)
    has_one_program_per_sm = out_features <= 16 * get_num_sms()
    block_n, block_bytes, max_stages = _tensor_core_choices.get((out_features, in_features)) or (
        16,
        1024 if has_one_program_per_sm or in_features > 2048 else 512,
        5 if has_one_program_per_sm else 3,
    )
    return TensorCoreConfig(
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_bytes // element_size,
        NUM_K_SLICES=4,
        num_warps=4,
        num_stages=_get_num_stages(max_stages, (block_n + block_m) * block_bytes),
    )


@cache
def get_gate_up_config(hidden_size: int) -> GemvConfig:
    return _make_gemv_config(4 if hidden_size <= 2048 else 2, hidden_size, 1)


@cache
def get_down_config(intermediate_size: int, padded_top_k: int) -> GemvConfig:
    max_block_k = max(8 // padded_top_k, 1) * _WARP_ELEMENTS
    block_k = _clamp(next_power_of_2(intermediate_size), 8, max_block_k)
    block_n = _clamp(_prev_power_of_2(16384 // (padded_top_k * intermediate_size)), 1, 8)
    num_warps = _clamp(padded_top_k * block_k // _WARP_ELEMENTS, 1, 8)
    return GemvConfig(BLOCK_N=block_n, BLOCK_K=block_k, num_warps=num_warps)


@cache
def get_sort_config() -> SortConfig:
    return SortConfig(BLOCK_SIZE=8192, num_warps=16)


@cache
def get_grouped_matmul_config(
    max_block_n: int, element_size: int, is_gated: bool
) -> GroupedMatmulConfig:
    block_n = _clamp(next_power_of_2(max_block_n), 32, 256)
    return GroupedMatmulConfig(
        BLOCK_M=128,
        BLOCK_N=block_n,
        BLOCK_K=128 // element_size,
        HALVE_LAST_TILE=True,
        num_warps=8,
        num_stages=_get_num_stages(4, (128 + block_n) * 128),
    )


@cache
def get_attention_config(num_kv_heads: int, head_size: int, element_size: int) -> AttentionConfig:
    """Four programs on an SM hide the latency of each other's scattered loads."""
    num_splits = _clamp(4 * get_num_sms() // num_kv_heads, 32, 256)
    if next_power_of_2(num_splits) > num_splits * 3 // 2:
        num_splits = _prev_power_of_2(num_splits)
    block_n = _clamp(16384 // (next_power_of_2(head_size) * element_size), 16, 128)
    return AttentionConfig(NUM_SPLITS=num_splits, BLOCK_N=block_n, num_warps=4, num_stages=2)
