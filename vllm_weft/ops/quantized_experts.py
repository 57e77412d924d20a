"""`experts` on weights in any format of `weight_format`, with biases and gpt-oss's activation.

A backend supplies `quantized_experts(out, x, topk_weights, topk_ids, w13, w2, activation,
expert_map, w13_interleave_size, up_first)`, where `w13` and `w2` are `PackedWeight`s of one format.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vllm_weft.ops import checks
from vllm_weft.ops.experts import (
    SWIGLU_LIMIT,
    SWIGLU_OAI,
    check_experts,
    compute_experts,
    make_experts_sample,
)
from vllm_weft.ops.norm_linear import ACTIVATIONS
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample
from vllm_weft.ops.weight_format import (
    FP8_BLOCK,
    FP8_CHANNEL,
    MXFP4,
    PackedWeight,
    WeightFormat,
    quantize_weight,
)

EXPERT_ACTIVATIONS = (*ACTIVATIONS, SWIGLU_OAI)


def _group_weights(args: Sequence[Any]) -> tuple[Any, ...]:
    """The op's arguments as those of a backend, with one `PackedWeight` for each projection."""
    w13, w2 = (PackedWeight(*tensors, *args[9:11]) for tensors in (args[3:6], args[6:9]))
    return *args[:3], w13, w2, *args[11:]


def _check(*args: Any) -> str | None:
    x, topk_weights, topk_ids, w13, w2, activation, expert_map, interleave_size, _ = _group_weights(
        args
    )
    reasons = [
        check_experts(x, topk_weights, topk_ids, w13, w2, expert_map, interleave_size),
        w13.check("w13", "w13_bias", x),
        w2.check("w2", "w2_bias", x),
    ]
    checks.check_dtype("w2", w2.values, w13.values.dtype)
    if activation not in EXPERT_ACTIVATIONS:
        raise ValueError(
            f"activation is {activation!r}; expected one of {', '.join(EXPERT_ACTIVATIONS)}"
        )
    return next(filter(None, reasons), None)


def _launch(kernels: Any, *args: Any) -> Tensor:
    out = args[0].new_empty(args[0].shape)
    if out.numel():
        kernels.quantized_experts(out, *_group_weights(args))
    return out


def _make_sample(
    weight_format: WeightFormat | None, *sizes: Any, bias: bool = False, **options: Any
) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        x, topk_weights, topk_ids, w13, w2, *rest = make_experts_sample(*sizes, **options)(inputs)
        tensors = []
        # The larger w13 takes some values past the clamp.
        for matrix in (w13 * (SWIGLU_LIMIT / 2 if SWIGLU_OAI in sizes else 1), w2):
            weight = quantize_weight(matrix, weight_format or WeightFormat(inputs.dtype))
            tensors += [*weight[:2], inputs.randn(*matrix.shape[:2]) if bias else None]
        return x, topk_weights, topk_ids, *tensors, weight.block_n, weight.block_k, *rest

    return build


@define(
    check=_check,
    launch=_launch,
    samples={
        "MXFP4, gpt-oss": _make_sample(
            MXFP4, 6, 2, 64, 160, SWIGLU_OAI, bias=True, layout=(1, False)
        ),
        "unquantized, gpt-oss": _make_sample(
            None, 4, 2, 30, 53, SWIGLU_OAI, bias=True, layout=(1, False)
        ),
        "FP8 by block": _make_sample(FP8_BLOCK, 4, 2, 144, 256),
        "FP8 by channel, expert map": _make_sample(
            FP8_CHANNEL, 8, 4, 32, 48, "gelu", bias=True, expert_parallel=True, layout=(16, True)
        ),
    },
)
def quantized_experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13: Tensor,
    w13_scale: Tensor | None,
    w13_bias: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    w2_bias: Tensor | None,
    block_n: int = 1,
    block_k: int = 0,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    w13_interleave_size: int = 0,
    up_first: bool = False,
) -> Tensor:
    """As `experts` without a residual, on the weights dequantized to fp32.

    A bias has one element for each row of its weight. `w2_bias` is added before the weighted sum.
    """
    return compute_experts(
        x,
        topk_weights,
        topk_ids,
        PackedWeight(w13, w13_scale, w13_bias, block_n, block_k),
        PackedWeight(w2, w2_scale, w2_bias, block_n, block_k),
        activation,
        expert_map,
        w13_interleave_size,
        up_first,
    )
