"""Ops that move rows between the tensor-parallel ranks, for any token count and any rank count.

Of T rows, rank r owns `[r * c, (r + 1) * c)`, where `c = ceil(T / tp_size)`. Its shard always has c
rows; those past T are padding. The rank is read at run time, so all ranks share one compiled graph.
They run through vLLM's communicator, and so have no backends of their own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_weft.compat.torch_library import OpOverload
from vllm_weft.ops.int8_collectives import select_communicator
from vllm_weft.ops.registry import LIBRARY


def get_shard_size(num_tokens: Any, tp_size: int) -> Any:
    """The same expression as vLLM's, so that symbolic sizes from both compare equal."""
    return -(num_tokens // -tp_size)


def get_tp_group() -> Any:
    from vllm import distributed

    return distributed.get_tp_group()


def _new_with_num_rows(x: Tensor, num_rows: int) -> Tensor:
    return x.new_empty((num_rows, *x.shape[1:]))


def _pad_rows(x: Tensor, num_rows: int) -> Tensor:
    """A copy of `x`, followed by rows of zeros."""
    out = _new_with_num_rows(x, num_rows)
    out[: len(x)] = x
    if num_rows > len(x):
        out[len(x) :] = 0
    return out


def define_op(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[..., Any]:
    """Register the decorated function as an op that is the same on every device."""

    def register(function: Callable[..., Any]) -> OpOverload:
        name = function.__name__
        if not hasattr(torch.ops.weft, name):
            schema = torch.library.infer_schema(function, mutates_args=mutates, op_name=name)
            LIBRARY.define(schema, tags=(torch.Tag.flexible_layout,))
            LIBRARY.impl(name, function, "CompositeExplicitAutograd")
            torch.library.register_fake(f"weft::{name}", fake, lib=LIBRARY)
        overload: OpOverload = getattr(torch.ops.weft, name).default
        return overload

    return register


@define_op(fake=lambda x, residual: _new_with_num_rows(residual, x.shape[0]))
def maybe_chunk_residual(x: Tensor, residual: Tensor) -> Tensor:
    """This rank's rows of `residual`, zero-padded, where `x` is a shard; else all of them.

    At one token the row counts are equal either way, and `x` is taken to be a shard.
    """
    try:
        group = get_tp_group()
    except AssertionError:  # With no engine there is no group, and one rank owns every row.
        group = None
    rank, tp_size = (0, 1) if group is None else (group.rank_in_group, group.world_size)
    shard_size = get_shard_size(len(residual), tp_size)
    if len(x) == shard_size:
        return _pad_rows(residual[rank * shard_size : (rank + 1) * shard_size], shard_size)
    if len(x) == len(residual):
        return _pad_rows(residual, len(x))
    raise ValueError(
        f"x has {len(x)} rows: neither the residual's {len(residual)}, "
        f"nor the {shard_size} that each of {tp_size} ranks owns"
    )


@define_op(fake=lambda x, tp_size: _new_with_num_rows(x, get_shard_size(x.shape[0], tp_size)))
def reduce_scatter_rows(x: Tensor, tp_size: int) -> Tensor:
    """This rank's rows of the sum of `x` over the ranks, zero-padded."""
    communicator = select_communicator(get_tp_group().device_communicator, x, len(x))
    if hasattr(communicator, "reduce_scatter_rows"):
        return communicator.reduce_scatter_rows(x)
    if len(x) % tp_size:
        x = _pad_rows(x, get_shard_size(len(x), tp_size) * tp_size)
    return communicator.reduce_scatter(x.contiguous(), 0)


@define_op(fake=_new_with_num_rows)
def all_gather_rows(x: Tensor, num_tokens: int) -> Tensor:
    """The shards of all ranks, concatenated and truncated to `num_tokens`."""
    x = x.contiguous()
    communicator = select_communicator(get_tp_group().device_communicator, x, num_tokens)
    if hasattr(communicator, "all_gather_rows"):
        return communicator.all_gather_rows(x, num_tokens)
    # Not every communicator supports FP8 or bool; all of them support uint8.
    payload = x.view(torch.uint8) if x.itemsize == 1 else x
    return communicator.all_gather(payload, 0)[:num_tokens].view(x.dtype)


@define_op(fake=lambda x, num_tokens: None, mutates=("x",))
def zero_padding_(x: Tensor, num_tokens: int) -> None:
    """Zero the padding rows of the shard `x`. Most ranks have none, and launch nothing."""
    num_valid_rows = max(num_tokens - get_tp_group().rank_in_group * len(x), 0)
    if num_valid_rows < len(x):
        x[num_valid_rows:] = 0


@define_op(fake=lambda x, residual, *_: (x.new_empty(x.shape), residual.new_empty(residual.shape)))
def reduce_scatter_norm_gather(
    x: Tensor, residual: Tensor, gamma: Tensor | None, epsilon: float, scale: float
) -> tuple[Tensor, Tensor]:
    """Add `scale` times the sum of `x` over the ranks to the shard `residual`, and normalize.

    Returns all the normalized rows, and the new shard of the residual. For CPU ranks only.
    """
    communicator = get_tp_group().device_communicator
    return communicator.reduce_scatter_norm_gather(x, residual, gamma, epsilon, scale)


# A shard crosses a graph split as the first rows of a tensor that has the full shape.


@define_op(fake=_new_with_num_rows)
def pack_shard(x: Tensor, num_tokens: int) -> Tensor:
    """A tensor of `num_tokens` rows that starts with the shard `x`. The rest is not written."""
    packed = _new_with_num_rows(x, num_tokens)
    packed[: len(x)] = x
    return packed


@define_op(fake=lambda x, tp_size: x.new_empty(x.shape))
def pack_own_rows(x: Tensor, tp_size: int) -> Tensor:
    """`pack_shard` of this rank's rows of `x`."""
    return pack_shard(maybe_chunk_residual(x[: get_shard_size(len(x), tp_size)], x), len(x))


@define_op(fake=lambda x, tp_size: x.new_empty(x.shape))
def gather_packed(x: Tensor, tp_size: int) -> Tensor:
    """The full tensor, of which each rank has packed its shard."""
    return all_gather_rows(x[: get_shard_size(len(x), tp_size)], len(x))


@define_op(fake=torch.empty_like)
def assume_replicated(x: Tensor) -> Tensor:
    """A copy of `x`. It marks `x` as replicated, for the pass over one subgraph."""
    return x.clone()
