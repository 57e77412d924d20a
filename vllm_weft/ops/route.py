"""Chooses each token's experts from the router's logits.

A backend supplies `route(topk_weights, topk_ids, *args)`, where `args` are the op's arguments. The
outputs are contiguous `[num_tokens, top_k]`, in fp32 and int32.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample

SCORINGS = ("softmax", "sigmoid")
MAX_EXPERTS = 1024


def _check(
    logits: Tensor,
    top_k: int,
    scoring_func: str,
    renormalize: bool,
    bias: Tensor | None,
    num_expert_group: int,
    topk_group: int,
    routed_scaling_factor: float,
    is_padding: Tensor | None,
) -> str | None:
    if logits.dim() != 2:
        raise ValueError(
            f"logits has shape {list(logits.shape)}; expected [num_tokens, num_experts]"
        )
    num_tokens, num_experts = logits.shape
    checks.check_same_device(logits=logits, bias=bias, is_padding=is_padding)
    checks.check_shape("bias", bias, (num_experts,))
    checks.check_shape("is_padding", is_padding, (num_tokens,))
    if scoring_func not in SCORINGS:
        raise ValueError(f"scoring_func is {scoring_func!r}; expected one of {', '.join(SCORINGS)}")
    if (
        not 0 < topk_group <= num_expert_group
        or num_experts % num_expert_group
        or (num_expert_group > 1 and num_expert_group == num_experts)
    ):
        raise ValueError(
            f"cannot select topk_group={topk_group} of num_expert_group={num_expert_group} "
            f"equal groups of num_experts={num_experts}"
        )
    if not 0 < top_k <= num_experts // num_expert_group * topk_group:
        raise ValueError(
            f"cannot select top_k={top_k} of {num_experts // num_expert_group * topk_group} experts"
        )
    if num_experts > MAX_EXPERTS or (is_padding is not None and not is_padding.is_contiguous()):
        return f"num_experts={num_experts} exceeds {MAX_EXPERTS}, or is_padding is strided"
    return checks.get_unsupported_tensor_reason(logits, bias)


def _launch(kernels: Any, logits: Tensor, top_k: int, *options: Any) -> tuple[Tensor, Tensor]:
    topk_weights = logits.new_empty((logits.shape[0], top_k), dtype=torch.float32)
    topk_ids = torch.empty_like(topk_weights, dtype=torch.int32)
    if logits.numel():
        kernels.route(topk_weights, topk_ids, logits, top_k, *options)
    return topk_weights, topk_ids


def _make_sample(
    num_experts: int,
    top_k: int,
    scoring_func: str = "softmax",
    renormalize: bool = True,
    *,
    bias: bool = False,
    groups: tuple[int, int] = (1, 1),
    padded: bool = False,
    tied: bool = False,
) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        logits = inputs.randn_per_token(num_experts)
        return (
            logits.round() if tied else logits,
            top_k,
            scoring_func,
            renormalize,
            inputs.randn(num_experts, dtype=torch.float32) if bias else None,
            *groups,
            2.5 if bias else 1.0,
            inputs.randint(2, inputs.num_tokens).bool() if padded else None,
        )

    return build


def _stable_topk_indices(scores: Tensor, k: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


@define(
    check=_check,
    launch=_launch,
    samples={
        "8 of 128": _make_sample(128, 8),
        "ties": _make_sample(128, 8, tied=True),
        "not renormalized, padded": _make_sample(60, 4, renormalize=False, padded=True),
        "sigmoid, bias": _make_sample(96, 6, "sigmoid", bias=True),
        "groups, bias": _make_sample(256, 8, "sigmoid", bias=True, groups=(8, 4)),
        "uneven groups, ties": _make_sample(120, 6, groups=(6, 3), tied=True),
    },
)
def route(
    logits: Tensor,
    top_k: int,
    scoring_func: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    num_expert_group: int = 1,
    topk_group: int = 1,
    routed_scaling_factor: float = 1.0,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The weights and ids of each token's `top_k` experts, best first; a tie goes to the lower id.

    `bias` affects the selection but not the weights. Experts come from the top `topk_group` groups.
    A group's score is its highest, or with a bias the sum of its highest two. A padding token gets
    id -1 and weight 0.
    """
    scores = logits.float().softmax(-1) if scoring_func == "softmax" else logits.float().sigmoid()
    scores = scores.nan_to_num(0.0)
    biased_scores = scores if bias is None else scores + bias.float()
    if topk_group < num_expert_group:
        grouped = biased_scores.unflatten(1, (num_expert_group, -1))
        group_scores = grouped.topk(1 if bias is None else 2).values.sum(-1)
        group_mask = torch.zeros_like(group_scores, dtype=torch.bool)
        group_mask.scatter_(1, _stable_topk_indices(group_scores, topk_group), True)
        biased_scores = grouped.masked_fill(~group_mask[..., None], -torch.inf).flatten(1)
    topk_ids = _stable_topk_indices(biased_scores, top_k)
    topk_weights = scores.gather(1, topk_ids)
    if renormalize:
        weight_sum = topk_weights.sum(-1, keepdim=True)
        topk_weights = topk_weights / torch.where(weight_sum > 0, weight_sum, 1.0)
    if is_padding is not None:
        padding = is_padding.bool()[:, None]
        topk_weights = topk_weights.masked_fill(padding, 0)
        topk_ids = topk_ids.masked_fill(padding, -1)
    return topk_weights * routed_scaling_factor, topk_ids.int().contiguous()
