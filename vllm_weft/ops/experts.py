"""The experts of an MoE layer: gated MLPs, weighted and summed, and the add-norm that follows.

A backend supplies `experts(out, norm, *args)`, where `norm` is None or an `AddNormArgs`, and `args`
are the fields of `ExpertsArgs`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_weft.ops import checks
from vllm_weft.ops.norm_linear import ACTIVATIONS, MAX_TOKENS, check_activation
from vllm_weft.ops.registry import define
from vllm_weft.ops.rms_norm import check_norm, npu_add_rms_norm_bias
from vllm_weft.ops.samples import Inputs, Sample
from vllm_weft.ops.weight_format import PackedWeight

# gpt-oss's clamped SwiGLU, under vLLM's name. Only `quantized_experts` accepts it.
SWIGLU_OAI, SWIGLU_ALPHA, SWIGLU_LIMIT = "swigluoai", 1.702, 7.0


class ExpertsArgs(NamedTuple):
    """The op's arguments before those of the add-norm."""

    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    w13: Tensor
    w2: Tensor
    activation: str
    expert_map: Tensor | None
    w13_interleave_size: int
    up_first: bool


class AddNormArgs(NamedTuple):
    residual_out: Tensor
    residual: Tensor
    gamma: Tensor | None
    epsilon: float


def get_max_decode_tokens(num_experts: int, top_k: int) -> int:
    """The most tokens that rarely share an expert, so that each reads its experts separately."""
    return max(1, min(num_experts // (2 * top_k), MAX_TOKENS))


def apply_activation(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    if activation != SWIGLU_OAI:
        return ACTIVATIONS[activation](gate) * up
    gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)


def compute_experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13: PackedWeight,
    w2: PackedWeight,
    activation: str,
    expert_map: Tensor | None,
    w13_interleave_size: int,
    up_first: bool,
) -> Tensor:
    """The reference's weighted sum, for any weight format."""
    num_local_experts, _, intermediate_size = w2.shape
    num_experts = num_local_experts if expert_map is None else expert_map.shape[0]
    topk_ids = topk_ids.long()
    if (topk_ids >= num_experts).any():
        raise ValueError(f"a topk_ids entry is not below the number of experts, {num_experts}")
    local_ids = (
        topk_ids
        if expert_map is None
        else torch.where(topk_ids < 0, -1, expert_map[topk_ids.clamp(min=0)])
    )
    if (local_ids >= num_local_experts).any():
        raise ValueError(
            f"an expert_map entry is not below the local expert count, {num_local_experts}"
        )
    acc = x.new_zeros(x.shape, dtype=torch.float32)
    for expert in local_ids[local_ids >= 0].unique().tolist() if intermediate_size else ():
        token, topk_index = torch.where(local_ids == expert)
        gate_up = w13.select_expert(expert).project(x[token])
        halves = [
            half.flatten(1)
            for half in gate_up.unflatten(
                1, (-1, 2, w13_interleave_size or intermediate_size)
            ).unbind(2)
        ]
        gate, up = halves[::-1] if up_first else halves
        intermediate = apply_activation(activation, gate, up).to(x.dtype)
        out = w2.select_expert(expert).project(intermediate)
        acc.index_add_(0, token, out * topk_weights[token, topk_index, None].float())
    return acc.to(x.dtype)


def check_experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13: PackedWeight,
    w2: PackedWeight,
    expert_map: Tensor | None,
    w13_interleave_size: int,
) -> str | None:
    """The part of `check` for shapes and indices, which no weight format changes."""
    checks.check_same_device(
        x=x,
        topk_weights=topk_weights,
        topk_ids=topk_ids,
        w13=w13.values,
        w2=w2.values,
        expert_map=expert_map,
    )
    if w2.values.dim() != 3 or topk_ids.dim() != 2 or topk_ids.is_floating_point():
        raise ValueError(
            f"w2 has shape {list(w2.values.shape)}, and "
            f"topk_ids {list(topk_ids.shape)} in {topk_ids.dtype}; "
            "expected [num_experts, hidden_size, intermediate_size] "
            "and [num_tokens, top_k] integers"
        )
    num_local_experts, hidden_size, intermediate_size = w2.shape
    checks.check_shape("x", x, (topk_ids.shape[0], hidden_size))
    checks.check_shape("topk_weights", topk_weights, topk_ids.shape)
    if w13.shape != (shape := (num_local_experts, 2 * intermediate_size, hidden_size)):
        raise ValueError(f"w13 has shape {list(w13.shape)}; expected {list(shape)}")
    if expert_map is not None and (
        expert_map.dim() != 1 or expert_map.dtype not in checks.INDEX_DTYPES
    ):
        raise ValueError(
            f"expert_map has shape {list(expert_map.shape)} and dtype {expert_map.dtype}; "
            "expected one dimension of int32 or int64"
        )
    if w13_interleave_size < 0 or (w13_interleave_size and intermediate_size % w13_interleave_size):
        raise ValueError(
            f"w13_interleave_size={w13_interleave_size} does not divide "
            f"intermediate_size={intermediate_size}"
        )
    if not (num_local_experts and intermediate_size and topk_ids.shape[1]):
        return "num_local_experts, intermediate_size or top_k is 0"
    if topk_ids.dtype not in checks.INDEX_DTYPES:
        return f"no kernel for {topk_ids.dtype} topk_ids"
    tensors = topk_weights, topk_ids, w13.values, w2.values, expert_map
    if not all(tensor is None or tensor.is_contiguous() for tensor in tensors):
        return "topk_weights, topk_ids, w13, w2 or expert_map is not contiguous"
    return None


def _check(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13: Tensor,
    w2: Tensor,
    activation: str,
    expert_map: Tensor | None,
    w13_interleave_size: int,
    up_first: bool,
    residual: Tensor | None,
    gamma: Tensor | None,
    epsilon: float,
) -> str | None:
    weights = PackedWeight(w13), PackedWeight(w2)
    reason = check_experts(x, topk_weights, topk_ids, *weights, expert_map, w13_interleave_size)
    check_activation(activation, w13.shape[1])
    if w13.dtype != x.dtype or w2.dtype != x.dtype:
        raise ValueError(f"w13 is {w13.dtype} and w2 {w2.dtype}, but x is {x.dtype}")
    if gamma is not None and residual is None:
        raise ValueError("gamma is given, but residual is None")
    return check_norm(x, residual, gamma) or reason


def _launch(kernels: Any, x: Tensor, *args: Any) -> list[Tensor]:
    *experts_args, residual, gamma, epsilon = args
    outputs = [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)]
    if x.numel():
        norm = None if residual is None else AddNormArgs(outputs[1], residual, gamma, epsilon)
        kernels.experts(outputs[0], norm, x, *experts_args)
    return outputs


def make_experts_sample(
    num_experts: int,
    top_k: int,
    hidden_size: int,
    intermediate_size: int,
    activation: str = "silu",
    *,
    expert_parallel: bool = False,
    layout: tuple[int, bool] = (0, False),
    norm: bool = False,
) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        logits = inputs.randn(inputs.num_tokens, num_experts, dtype=torch.float32)
        topk_weights, topk_ids = logits.softmax(-1).topk(top_k)
        expert_map, num_local_experts = None, num_experts
        if expert_parallel:  # Every other expert is on this rank, and some ids are padding.
            index = torch.arange(num_experts, dtype=torch.int32, device=inputs.device)
            expert_map = torch.where(index % 2 == 1, index // 2, -1)
            num_local_experts = num_experts // 2
            topk_ids[1::3, 0] = -1
        return (
            inputs.randn_per_token(hidden_size),
            topk_weights / topk_weights.sum(-1, keepdim=True),
            topk_ids.int(),
            inputs.randn(
                num_local_experts, 2 * intermediate_size, hidden_size, scale=hidden_size**-0.5
            ),
            inputs.randn(
                num_local_experts, hidden_size, intermediate_size, scale=intermediate_size**-0.5
            ),
            activation,
            expert_map,
            *layout,
            *(
                (inputs.randn_per_token(hidden_size), inputs.norm_weight(hidden_size))
                if norm
                else ()
            ),
        )

    return build


@define(
    check=_check,
    launch=_launch,
    samples={
        "2 of 24": make_experts_sample(24, 2, 64, 32),
        "odd sizes, add-norm": make_experts_sample(7, 3, 72, 40, "gelu", norm=True),
        "unaligned rows, add-norm": make_experts_sample(4, 2, 30, 7, norm=True),
        "expert map, padding": make_experts_sample(8, 4, 32, 48, "gelu_tanh", expert_parallel=True),
        "up first": make_experts_sample(4, 2, 32, 16, layout=(0, True)),
        "interleaved by 32 rows": make_experts_sample(3, 1, 32, 96, layout=(32, True)),
    },
)
def experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13: Tensor,
    w2: Tensor,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    w13_interleave_size: int = 0,
    up_first: bool = False,
    residual: Tensor | None = None,
    gamma: Tensor | None = None,
    epsilon: float = 1e-6,
) -> list[Tensor]:
    """The weighted sum of each token's experts; with a `residual`, its add-norm and the new sum.

    `expert_map` maps an id to an index in `w13` and `w2`; a negative id or index adds nothing.
    Gate and up rows alternate every `w13_interleave_size` rows (0: two halves), up first if
    `up_first`. The activation's output is a matmul operand, so it is rounded to `x.dtype`.
    """
    weights = PackedWeight(w13), PackedWeight(w2)
    out = compute_experts(
        x, topk_weights, topk_ids, *weights, activation, expert_map, w13_interleave_size, up_first
    )
    if residual is None:
        return [out]
    y, _, residual_out = npu_add_rms_norm_bias.reference(out, residual, gamma, None, epsilon)
    return [y, residual_out]
