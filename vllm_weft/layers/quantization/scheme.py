"""How a checkpoint stores one layer's quantized weights."""

from typing import NamedTuple

import torch

from vllm_weft.ops.weight_format import DECODE_WIDTH, FP8_CHANNEL, WeightFormat
from vllm_weft.selection.cpu_support import raise_unsupported


class Scheme(NamedTuple):
    weight_format: WeightFormat = FP8_CHANNEL
    # One scale for each matrix. Once loaded it is repeated for each row, so the projections of a
    # fused layer keep their own scales, and nothing is requantized.
    is_per_tensor: bool = False
    scale_name: str = "weight_scale"
    # The checkpoint has activation scales. They are loaded, and not used.
    has_input_scale: bool = False


def get_block_format(block_shape: list[int]) -> WeightFormat:
    block_n, block_k = block_shape
    if block_n.bit_count() != 1 or block_k % DECODE_WIDTH:
        raise_unsupported(f"FP8 weights in blocks of {block_n} x {block_k}")
    return WeightFormat(torch.float8_e4m3fn, block_n, block_k)
