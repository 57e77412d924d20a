"""Splits the rows of a tensor into chunks of equal shape, and merges them again.

The rows are first divided into `num_shards` shards, as `collectives` divides them among ranks, and
a chunk holds the same part of each shard. A reduce-scatter of a chunk is then a chunk of the
rank's own shard, so chunking does not change which rank owns a row.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_weft.ops.collectives import define_op, get_shard_size


def _get_part_size(num_rows: Any, num_chunks: int, num_shards: int) -> Any:
    """The rows that a chunk has for each shard, padding included."""
    shard_size = num_rows if num_shards == 1 else get_shard_size(num_rows, num_shards)
    return (shard_size + num_chunks - 1) // num_chunks


def _get_parts(
    num_rows: int, index: int, num_chunks: int, num_shards: int
) -> Iterator[tuple[int, int]]:
    """For each shard, the first row and the number of rows that belong to chunk `index`."""
    shard_size = get_shard_size(num_rows, num_shards)
    part_size = _get_part_size(num_rows, num_chunks, num_shards)
    for shard in range(num_shards):
        end = min((shard + 1) * shard_size, num_rows)
        start = min(shard * shard_size + index * part_size, end)
        yield start, min(part_size, end - start)


def _resize_shape(x: Tensor, dim: int, num_rows: Any) -> tuple[Any, ...]:
    return (*x.shape[:dim], num_rows, *x.shape[dim + 1 :])


def _fake_take_chunk(
    x: Tensor, dim: int, index: int, num_chunks: int, num_shards: int, after: Any
) -> Tensor:
    num_rows = num_shards * _get_part_size(x.shape[dim], num_chunks, num_shards)
    return x.new_empty(_resize_shape(x, dim, num_rows))


@define_op(fake=_fake_take_chunk)
def take_chunk(
    x: Tensor, dim: int, index: int, num_chunks: int, num_shards: int, after: Sequence[Tensor]
) -> Tensor:
    """A copy of chunk `index` of `x` along `dim`, made after the ops that produce `after`.

    Padding repeats row 0: a row of zeros could give NaN, which not every MoE router tolerates.
    """
    part_size, pieces = _get_part_size(x.shape[dim], num_chunks, num_shards), []
    for start, length in _get_parts(x.shape[dim], index, num_chunks, num_shards):
        pieces.append(x.narrow(dim, start, length))
        if length < part_size:
            pieces.append(x.narrow(dim, 0, 1).expand(_resize_shape(x, dim, part_size - length)))
    return torch.cat(pieces, dim).contiguous()


@define_op(fake=lambda chunks, dim, n, _: chunks[0].new_empty(_resize_shape(chunks[0], dim, n)))
def merge_chunks(chunks: Sequence[Tensor], dim: int, num_rows: int, num_shards: int) -> Tensor:
    """The inverse of `take_chunk`: the tensor of `num_rows` rows, without the padding."""
    part_size = _get_part_size(num_rows, len(chunks), num_shards)
    parts = [list(_get_parts(num_rows, i, len(chunks), num_shards)) for i in range(len(chunks))]
    pieces = [
        chunk.narrow(dim, shard * part_size, chunk_parts[shard][1])
        for shard in range(num_shards)
        for chunk, chunk_parts in zip(chunks, parts, strict=True)
    ]
    return torch.cat(pieces, dim).contiguous()
