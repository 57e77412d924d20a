"""Choosing the next token: top-k and top-p masks, and seeded Gumbel-max sampling.

A backend supplies `keep_likeliest`, with the op's arguments, and

    gumbel_argmax(token_ids, logits, temperatures, seeds, positions)

Logits may have any row stride; the other tensors are contiguous.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample

_UINT32_MASK = 0xFFFFFFFF


def _check_rows(logits: Tensor, **per_row: tuple[Tensor | None, torch.dtype]) -> str | None:
    if logits.dim() != 2 or not logits.shape[1]:
        raise ValueError(f"logits has shape {list(logits.shape)}; expected [num_reqs, vocab_size]")
    for name, (tensor, dtype) in per_row.items():
        checks.check_same_device(logits=logits, **{name: tensor})
        checks.check_shape(name, tensor, (logits.shape[0],))
        checks.check_dtype(name, tensor, dtype)
    if not all(tensor is None or tensor.is_contiguous() for tensor, _ in per_row.values()):
        return "a per-row argument is not contiguous"
    return checks.get_unsupported_tensor_reason(logits)


def _launch_mask(kernels: Any, logits: Tensor, *args: Tensor | None) -> None:
    if logits.numel():
        kernels.keep_likeliest(logits, *args)


def _mask_sample(with_k: bool, with_p: bool) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        top_k = (inputs.randint(40, inputs.num_tokens) ** 2 + 1).int()
        top_p = (inputs.randint(10, inputs.num_tokens) + 1) / 10
        return (
            inputs.randn_per_token(1100)[:, :1001] * 3,
            top_k if with_k else None,
            top_p if with_p else None,
        )

    return build


@define(
    check=lambda logits, top_k, top_p: _check_rows(
        logits, top_k=(top_k, torch.int32), top_p=(top_p, torch.float32)
    ),
    launch=_launch_mask,
    mutates=("logits",),
    samples={
        "top-k": _mask_sample(True, False),
        "top-p": _mask_sample(False, True),
        "both": _mask_sample(True, True),
    },
)
def keep_likeliest(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> None:
    """Apply top-k and then top-p in place: set every other logit to -inf.

    Top-k keeps ties. Top-p prefers the lower token, and keeps at least one. NaN ranks first.
    """
    sorted_logits, sorted_indices = logits.sort(stable=True, dim=-1, descending=True)
    if top_k is not None:
        threshold = sorted_logits.gather(1, top_k.clamp(1, logits.shape[1]).long()[:, None] - 1)
        sorted_logits.masked_fill_(sorted_logits < threshold, -torch.inf)
    if top_p is not None:
        p = top_p[:, None]
        top_p_mask = (sorted_logits.double().softmax(-1).cumsum(-1)[:, :-1] >= p) & (p < 1)
        sorted_logits[:, 1:].masked_fill_(top_p_mask, -torch.inf)
    logits.scatter_(1, sorted_indices, sorted_logits)


def _fmix32(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on the low 32 bits."""
    x = x & _UINT32_MASK
    x = (x ^ x >> 16) * 0x85EBCA6B & _UINT32_MASK
    x = (x ^ x >> 13) * 0xC2B2AE35 & _UINT32_MASK
    return x ^ x >> 16


def _launch_gumbel(kernels: Any, logits: Tensor, *per_row: Tensor) -> Tensor:
    token_ids = logits.new_empty(logits.shape[0], dtype=torch.int64)
    if logits.numel():
        kernels.gumbel_argmax(token_ids, logits, *per_row)
    return token_ids


def _gumbel_sample(inputs: Inputs) -> tuple[Any, ...]:
    return (
        inputs.randn_per_token(1100)[:, :1001],
        inputs.randint(3, inputs.num_tokens).float(),
        inputs.randint(2**62, inputs.num_tokens) - 2**61,
        inputs.randint(4096, inputs.num_tokens),
    )


@define(
    check=lambda logits, temperatures, seeds, positions: _check_rows(
        logits,
        temperatures=(temperatures, torch.float32),
        seeds=(seeds, torch.int64),
        positions=(positions, torch.int64),
    ),
    launch=_launch_gumbel,
    samples={"greedy and random rows": _gumbel_sample},
)
def gumbel_argmax(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """A token sampled from each row's softmax, or its argmax where the temperature is zero.

    The logits are already divided by the temperature. The noise is a hash of seed, position and
    token, so a seeded request samples the same in any batch. A row's first NaN is its argmax.
    """
    inner_key = _fmix32(_fmix32(seeds) + positions)[:, None]
    outer_key = _fmix32(_fmix32((seeds >> 32) + 0x9E3779B9) + inner_key[:, 0])[:, None]
    token_ids = torch.arange(logits.shape[1], device=logits.device)
    bits = _fmix32(_fmix32(token_ids + inner_key) ^ outer_key) >> 1
    # The argmax picks small values, where floats are dense; the clamp keeps the logarithm finite.
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    noise = torch.log(-torch.log1p(-uniform))
    return (logits.float() - noise * (temperatures != 0)[:, None]).argmax(-1)
