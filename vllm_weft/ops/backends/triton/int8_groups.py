"""Activations to and from int8 with a scale for each group."""

import triton.language as tl
from torch import Tensor

from vllm_weft.ops.backends.triton.launch import cdiv, kernel, wait_for_pdl
from vllm_weft.ops.int8_groups import GROUP_SIZE, INT8_MAX, MIN_SCALE

# A program's 4 warps then load 16 bytes of int8 in each thread.
_BLOCK_GROUPS = 32


@kernel(do_not_specialize=("term_stride", "scale_term_stride"))
def _convert_int8_groups(
    out: tl.tensor,
    out_scales: tl.tensor,
    x: tl.tensor,
    token_stride: int,
    term_stride: int,
    scales: tl.tensor,
    scale_token_stride: int,
    scale_term_stride: int,
    TERM_STRIDE_UNIT: tl.constexpr,
    NUM_TERMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    INT8_MAX: tl.constexpr,
    MIN_SCALE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK_GROUPS` groups of one token, so each byte is read once."""
    NUM_GROUPS: tl.constexpr = (HIDDEN_SIZE + GROUP_SIZE - 1) // GROUP_SIZE
    NUM_BLOCKS: tl.constexpr = (NUM_GROUPS + BLOCK_GROUPS - 1) // BLOCK_GROUPS
    token = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64)
    groups = tl.program_id(0) % NUM_BLOCKS * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    columns = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    mask = columns < HIDDEN_SIZE
    wait_for_pdl(PDL)
    row = x + token * token_stride
    if scales is None:
        total = tl.load(row + columns, mask, 0).to(tl.float32)
    else:
        total = tl.zeros((BLOCK_GROUPS, GROUP_SIZE), tl.float32)
        row_scales = scales + token * scale_token_stride
        for _ in tl.static_range(NUM_TERMS):
            scale = tl.load(row_scales + groups, groups < NUM_GROUPS, 0).to(tl.float32)
            total += tl.load(row + columns, mask, 0).to(tl.float32) * scale[:, None]
            row += term_stride * TERM_STRIDE_UNIT
            row_scales += scale_term_stride
    if out_scales is not None:
        maxima = tl.max(tl.where(total == total, tl.abs(total), float("inf")), 1)
        out_scale = tl.maximum(maxima * (1 / INT8_MAX), MIN_SCALE).to(tl.bfloat16)
        tl.store(out_scales + token * NUM_GROUPS + groups, out_scale, groups < NUM_GROUPS)
        total = tl.floor(tl.div_rn(total, out_scale.to(tl.float32)[:, None]) + 0.5)
        total = tl.minimum(tl.maximum(tl.where(total == total, total, 0.0), -INT8_MAX), INT8_MAX)
    tl.store(out + token * HIDDEN_SIZE + columns, total.to(out.dtype.element_ty), mask)


def convert_int8_groups(
    out: Tensor, out_scales: Tensor | None, x: Tensor, scales: Tensor | None
) -> None:
    num_tokens, num_terms, hidden_size = x.shape
    # This stride follows the token count. Its unit tells Triton that loads are aligned.
    unit = 1 if hidden_size % 16 or x.stride(1) % 16 else 16
    _convert_int8_groups(
        num_tokens * cdiv(hidden_size, GROUP_SIZE * _BLOCK_GROUPS),
        out,
        out_scales,
        x,
        x.stride(0),
        x.stride(1) // unit,
        scales,
        *((0, 0) if scales is None else scales.stride()[:2]),
        TERM_STRIDE_UNIT=unit,
        NUM_TERMS=num_terms,
        HIDDEN_SIZE=hidden_size,
        GROUP_SIZE=GROUP_SIZE,
        BLOCK_GROUPS=_BLOCK_GROUPS,
        INT8_MAX=INT8_MAX,
        MIN_SCALE=MIN_SCALE,
        # Its input may come from another stream.
        launch_pdl=False,
    )
