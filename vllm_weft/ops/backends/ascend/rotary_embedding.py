"""The Triton rotary kernel, on an NPU's tiles and grids."""

from typing import Any

from torch import Tensor

from vllm_weft.ops.backends.ascend import tiling
from vllm_weft.ops.backends.triton import rotary_embedding as triton_kernels


def rotate(
    query_out: Tensor,
    key_out: Tensor | None,
    query: Tensor,
    key: Tensor | None,
    positions: Tensor,
    *rotary_args: Any,
) -> None:
    num_tokens, num_heads, head_size = query.shape
    config = tiling.get_rotary_config(head_size)
    num_kv_heads = 0 if key is None else key.shape[1]
    for token_slice in tiling.split_tokens(num_tokens, num_heads + num_kv_heads, config.BLOCK_M):
        q, k = query[token_slice], None if key is None else key[token_slice]
        # The kernel detects an in-place call by the identity of its arguments.
        q_out = q if query_out is query else query_out[token_slice]
        k_out = None if key_out is None else key_out[token_slice]
        triton_kernels.rotate(
            q_out, k_out, q, k, positions[..., token_slice], *rotary_args, config=config
        )
