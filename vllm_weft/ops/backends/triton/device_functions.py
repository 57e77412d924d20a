"""Device functions that several kernels share."""

import triton
import triton.language as tl

from vllm_weft.ops.backends.triton.launch import INTERPRETED

FP8_MAX = tl.constexpr(448.0)
_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def load_f32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def round_to_dtype(x: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """`x` in fp32, rounded to the element type of `pointer`."""
    return x.to(pointer.dtype.element_ty).to(tl.float32)


@triton.jit
def clamp_to_fp8(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # The interpreter has no bf16 arithmetic.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def act_and_mul(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        gate *= tl.sigmoid(gate)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh z) / 2 is sigmoid 2z
        gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    return gate * up


@triton.jit
def get_w13_row(
    channel: tl.tensor, is_up: tl.tensor, INTERLEAVE: tl.constexpr, UP_FIRST: tl.constexpr
) -> tl.tensor:
    """A channel's gate or up row, in a weight where the two alternate every `INTERLEAVE` rows."""
    first_row = channel // INTERLEAVE * (2 * INTERLEAVE) + channel % INTERLEAVE
    return first_row + (1 - is_up if UP_FIRST else is_up) * INTERLEAVE


@triton.jit
def _narrow_index(index: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """`index` as int32; negative unless it is in `[0, LIMIT)`."""
    if index.dtype == tl.int64:
        index = tl.maximum(index, -1)
    return tl.where(index < LIMIT, index.to(tl.int32), -1)


@triton.jit
def load_local_expert(
    topk_ids: tl.tensor,
    mask: tl.tensor,
    expert_map: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_LOCAL_EXPERTS: tl.constexpr,
) -> tl.tensor:
    """The local index of each expert id; negative for a remote, masked or negative id."""
    expert = tl.load(topk_ids, mask, other=-1)
    tl.device_assert(expert < NUM_EXPERTS, "a topk_ids entry is not below the number of experts")
    expert = _narrow_index(expert, NUM_EXPERTS)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, expert >= 0, other=-1)
        tl.device_assert(
            expert < NUM_LOCAL_EXPERTS, "an expert_map entry is not below the local expert count"
        )
        expert = _narrow_index(expert, NUM_LOCAL_EXPERTS)
    return expert
