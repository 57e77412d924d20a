"""Top-k routing, with optional expert groups."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_weft.ops.backends.triton.device_functions import load_f32
from vllm_weft.ops.backends.triton.launch import kernel, next_power_of_2, wait_for_pdl

_MIN_KEY = tl.constexpr(-(2**31))


@triton.jit
def _to_sort_key(score: tl.tensor) -> tl.tensor:
    """Integers that sort as these floats do; a warp finds their maximum in one instruction."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _argmax(keys: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(keys == tl.max(keys), index, 2**30))


@triton.jit
def _get_group_mask(
    biased_score: tl.tensor,
    expert: tl.tensor,
    NUM_GROUPS: tl.constexpr,
    TOPK_GROUPS: tl.constexpr,
    SUM_TOP_2: tl.constexpr,
) -> tl.tensor:
    """The mask of the top groups; `biased_score` is `[num_groups, group_size]`, padded."""
    score = tl.max(biased_score, 1)
    if SUM_TOP_2:
        max_expert = tl.min(tl.where(biased_score == score[:, None], expert, 2**30), 1)
        score += tl.max(tl.where(expert == max_expert[:, None], -float("inf"), biased_score), 1)
    group = tl.arange(0, biased_score.shape[0])
    keys = tl.where(group < NUM_GROUPS, _to_sort_key(score), _MIN_KEY)
    is_selected = group < 0
    for _ in tl.static_range(TOPK_GROUPS):
        is_selected |= group == _argmax(tl.where(is_selected, _MIN_KEY, keys), group)
    return is_selected[:, None]


@kernel()
def _route(
    topk_weights: tl.tensor,
    topk_ids: tl.tensor,
    logits: tl.tensor,
    logits_stride: int,
    bias: tl.tensor,
    is_padding: tl.tensor,
    routed_scaling_factor: float,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TOPK_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_SHAPE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Select `topk_weights` and `topk_ids`, `[num_tokens, TOP_K]`, from each row of `logits`.

    A program is one warp and takes one token, so no reduction needs shared memory. It holds the
    experts as `PADDED_SHAPE`: `(NUM_GROUPS, GROUP_SIZE)`, each rounded up to a power of two.
    """
    token = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, PADDED_SHAPE[0])[:, None]
    index_in_group = tl.arange(0, PADDED_SHAPE[1])[None, :]
    expert = group * GROUP_SIZE + index_in_group
    is_valid = (group < NUM_GROUPS) & (index_in_group < GROUP_SIZE)
    wait_for_pdl(PDL)

    logit = tl.where(
        is_valid, load_f32(logits + token * logits_stride + expert, is_valid), -float("inf")
    )
    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    score = tl.where(score == score, score, 0.0)  # A row with NaNs still picks distinct experts.
    biased_score = score if bias is None else score + load_f32(bias + expert, is_valid)
    if TOPK_GROUPS < NUM_GROUPS:
        biased_score = tl.where(is_valid, biased_score, -float("inf"))
        is_valid &= _get_group_mask(biased_score, expert, NUM_GROUPS, TOPK_GROUPS, bias is not None)

    keys = tl.where(is_valid, _to_sort_key(biased_score), _MIN_KEY)
    topk_index = tl.full(keys.shape, -1, tl.int32)
    for k in tl.static_range(TOP_K):
        is_selected = is_valid & (expert == _argmax(keys, expert))
        topk_index = tl.where(is_selected, k, topk_index)
        keys = tl.where(is_selected, _MIN_KEY, keys)
    if RENORMALIZE:
        score_sum = tl.sum(tl.where(topk_index >= 0, score, 0.0))
        score /= tl.where(score_sum > 0, score_sum, 1.0)
    if is_padding is not None:
        is_padding_token = tl.load(is_padding + token) != 0
        score = tl.where(is_padding_token, 0.0, score)
        expert = tl.where(is_padding_token, -1, expert)
    tl.store(
        topk_weights + token * TOP_K + topk_index, score * routed_scaling_factor, topk_index >= 0
    )
    tl.store(topk_ids + token * TOP_K + topk_index, expert, topk_index >= 0)


def route(
    topk_weights: Tensor,
    topk_ids: Tensor,
    logits: Tensor,
    top_k: int,
    scoring_func: str,
    renormalize: bool,
    bias: Tensor | None,
    num_expert_group: int,
    topk_group: int,
    routed_scaling_factor: float,
    is_padding: Tensor | None,
) -> None:
    num_tokens, num_experts = logits.shape
    if topk_group == num_expert_group:
        num_expert_group = topk_group = 1
    group_size = num_experts // num_expert_group
    _route(
        num_tokens,
        topk_weights,
        topk_ids,
        logits,
        logits.stride(0),
        bias,
        is_padding,
        routed_scaling_factor,
        TOP_K=top_k,
        SIGMOID=scoring_func == "sigmoid",
        RENORMALIZE=renormalize,
        NUM_GROUPS=num_expert_group,
        TOPK_GROUPS=topk_group,
        GROUP_SIZE=group_size,
        PADDED_SHAPE=(next_power_of_2(num_expert_group), next_power_of_2(group_size)),
        num_warps=1,
    )
