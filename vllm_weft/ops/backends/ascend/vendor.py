"""torch-npu's ops, with the signatures of `torch.ops.weft`, and the arguments that each supports.

All of them allocate their results, so the in-place ops have no entry: each would need a copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops.implementation import Implementation

_NAME = "torch-npu's op"
# No sections, and the M-RoPE sections for which vllm-ascend uses `npu_mrope`.
_SECTIONS = {(), (16, 24, 24), (8, 12, 12)}


def _supports_norm(x: Tensor, gamma: Tensor | None, epsilon: float) -> bool:
    return gamma is not None and gamma.dtype == x.dtype


def _run_norm(x: Tensor, gamma: Tensor, epsilon: float) -> Any:
    return torch.ops.npu.npu_rms_norm(x, gamma, epsilon)[0].contiguous()


def _supports_add_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> bool:
    # torch-npu does not promise to add in fp32, and an fp16 sum can overflow.
    return beta is None and x1.dtype != torch.float16 and _supports_norm(x1, gamma, epsilon)


def _run_add_norm(x1: Tensor, x2: Tensor, gamma: Tensor, beta: None, epsilon: float) -> Any:
    return tuple(x.contiguous() for x in torch.ops.npu.npu_add_rms_norm(x1, x2, gamma, epsilon))


def _supports_rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    sections: Sequence[int] | None,
    interleaved: bool,
) -> bool:
    is_flat = all(x is not None and x.dim() == 2 and x.shape[1] for x in (query, key))
    # Its rotary_dim must be a multiple of 64 bytes.
    is_aligned = (
        cos_sin_cache.dtype == query.dtype and not cos_sin_cache.shape[1] * query.itemsize % 64
    )
    return is_flat and is_aligned and tuple(sections or ()) in _SECTIONS and not interleaved


def _run_rotary(positions: Tensor, query: Tensor, key: Tensor, *args: Any) -> list[Tensor]:
    head_size, cos_sin_cache, is_neox, sections, _ = args
    results = torch.ops.npu.npu_mrope(
        *(x.contiguous() for x in (positions.long(), query, key, cos_sin_cache)),
        head_size,
        mrope_section=list(sections or (0, 0, 0)),
        rotary_mode="half" if is_neox else "interleave",
    )
    return list(results)


OPS = {
    "rms_norm": Implementation(_NAME, _run_norm, _supports_norm),
    "npu_add_rms_norm_bias": Implementation(_NAME, _run_add_norm, _supports_add_norm),
    "rotated": Implementation(_NAME, _run_rotary, _supports_rotary),
}
