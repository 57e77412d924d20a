"""The Triton norm kernel, on an NPU's tiles and grids."""

from typing import Any

from torch import Tensor

from vllm_weft.ops.backends.ascend import tiling
from vllm_weft.ops.backends.triton import rms_norm as triton_kernels


def rms_norm(y: Tensor, *arguments: Any) -> None:
    *per_token, gamma, beta, epsilon = y, *arguments
    config = tiling.get_norm_config(y.shape[-1])
    for token_slice in tiling.split_tokens(len(y), y.shape[1:-1].numel(), config.BLOCK_M):
        sliced: Any = [x if x is None else x[token_slice] for x in per_token]
        sliced += gamma, beta, epsilon
        triton_kernels.rms_norm(*sliced, config=config)
