"""The overlap on real ranks, over gloo. Every check compares values at 1, 2, 3, 5 and 12 tokens."""

import functools
import random

import pytest
import torch
from torch.nn import functional

from tests.compilation.models import STEPS, create_random_model, moe_model
from tests.compilation.overlapped import OverlapResult, check_overlap
from tests.compilation.sharded import HIDDEN_SIZE, add_norm, attention, rms_norm
from vllm_weft.ops.collectives import get_shard_size
from vllm_weft.ops.token_chunks import merge_chunks, take_chunk

BYTES_PER_TOKEN = HIDDEN_SIZE * 4


@pytest.fixture
def overlap(ranks):
    def run(model, tp_size=2, **options) -> OverlapResult:
        first, *others = ranks.run(tp_size, functools.partial(check_overlap, model, **options))
        for other in others:
            assert (other.outcome, other.schedules) == (first.outcome, first.schedules)
        return first

    return run


def gated_mlp(layers, x):
    gate_up = x @ torch.cat((layers.matrix, layers.matrix.flip(0)), 1)
    return layers.project(functional.silu(gate_up[:, :HIDDEN_SIZE]) * gate_up[:, HIDDEN_SIZE:])


def decoder(layers, x, extra):
    residual = layers.all_reduce(x)
    x = rms_norm(residual, layers.gamma, 1e-6)
    for _ in range(2):
        x = layers.project(attention(layers.partial(x)))
        x, residual = add_norm(x, residual, layers.gamma, 1e-6)
        x, residual = add_norm(gated_mlp(layers, x), residual, layers.gamma, 1e-6)
    return x


@pytest.mark.parametrize(
    ("tp_size", "num_chunks", "sharded", "split"),
    [(2, 2, False, False), (3, 4, False, True), (2, 4, True, True), (3, 2, True, False)],
)
def test_every_collective_of_a_decoder_is_overlapped(overlap, tp_size, num_chunks, sharded, split):
    result = overlap(decoder, tp_size, num_chunks=num_chunks, sharded=sharded, split=split)

    totals, num_collectives = result.outcome.totals, 10 if sharded else 5
    assert (result.outcome.rewrites, result.outcome.left_alone) == (num_collectives, {})
    assert totals["overlapped_bytes_per_token"] == totals["sent_bytes_per_token"] > 0
    assert totals["chunked_matmuls"] == 8
    assert max(after for _, after in result.peaks) <= max(before for before, _ in result.peaks)
    assert result.after["wait_collective"] == num_collectives * num_chunks
    for blocking_op in ("all_reduce", "reduce_scatter_rows", "all_gather_rows", "gather_packed"):
        assert not result.after[blocking_op]


def test_a_chunk_computes_between_the_start_and_the_wait_of_another(overlap):
    result = overlap(decoder, split=True)

    # The output projection, the MLP and the next QKV projection, each for two chunks.
    assert result.schedules[1] == "MS" * 2 + "WMMS" * 2 + "WM" * 2
    assert result.schedules[0] == "S" * 2 + "WM" * 2
    assert set(result.shapes_at_splits) == {(12, HIDDEN_SIZE)}


@pytest.mark.parametrize(
    ("num_chunks", "expected"),
    [(2, "MS" * 2 + "WS" * 2 + "WM" * 2), (4, "MS" + "MSWS" * 3 + "WM" + "WS" + "WM" * 3)],
)
def test_all_gather_starts_one_chunk_behind_the_reduce_scatter(overlap, num_chunks, expected):
    def model(layers, x, extra):
        return layers.partial(rms_norm(layers.project(x), layers.gamma, 1e-6))

    assert overlap(model, num_chunks=num_chunks, sharded=True).schedules == [expected]


def test_residual_stays_chunked_across_attention(overlap):
    result = overlap(decoder)

    # Only the input and attention's outputs are chunked; only its inputs and the output are merged.
    assert (result.after["take_chunk"], result.after["merge_chunks"]) == (3 * 2, 3)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("num_tokens", [2, 5, HIDDEN_SIZE])
def test_static_shape_graph_is_overlapped(overlap, num_tokens, sharded):
    result = overlap(decoder, static_num_tokens=num_tokens, sharded=sharded, shared_memory=True)

    assert result.outcome.rewrites == (10 if sharded else 5)


@pytest.mark.parametrize("split", [False, True])
def test_collectives_around_an_unchunked_moe_layer_are_overlapped(overlap, split):
    result = overlap(functools.partial(moe_model, deepstack=True), sharded=True, split=split)

    assert result.outcome.rewrites == 8
    assert not result.after["gather_packed"]


def test_matmul_stays_unchunked_if_merging_its_output_would_raise_the_peak(overlap):
    def model(layers, x, extra):
        normed, residual = add_norm(layers.project(x), extra, layers.gamma, 1e-6)
        qkv = normed @ layers.matrix.repeat(1, 8)
        return qkv, qkv[:, :32].cumsum(0), residual

    result = overlap(model)

    assert (result.outcome.rewrites, result.outcome.totals["chunked_matmuls"]) == (1, 1)
    assert "would raise the peak memory" in "".join(result.outcome.left_alone)
    ((before, after),) = result.peaks
    assert after <= before


def test_leading_batch_dimension_is_chunked(overlap):
    def model(layers, x, extra):
        x = layers.project(x[None])
        return layers.partial(rms_norm(x + extra, layers.gamma, 1e-6))[0, :, 4:]

    result = overlap(model, num_chunks=3)

    assert (result.outcome.rewrites, result.outcome.totals["chunked_matmuls"]) == (1, 2)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda layers, x, extra: attention(layers.all_reduce(attention(x)) * 2), "no matmul"),
        (lambda layers, x, extra: layers.all_reduce(x).T @ extra, "no matmul"),
        (lambda layers, x, extra: layers.project(x.sum(0, keepdim=True)), "not the token count"),
    ],
)
def test_unsupported_graph_is_unchanged_with_a_skip_reason(overlap, model, reason):
    result = overlap(model)

    assert result.after == result.before
    assert reason in "".join(result.outcome.left_alone)


@pytest.mark.parametrize("seed", range(20))
def test_merge_inverts_take_chunk_and_each_row_keeps_its_shard(seed):
    rng = random.Random(seed)
    num_rows, num_chunks, num_shards = rng.randint(1, 40), rng.randint(2, 5), rng.randint(1, 4)
    x = torch.arange(num_rows).view(1, -1, 1).expand(1, -1, 3)

    chunks = [take_chunk(x, 1, i, num_chunks, num_shards, []) for i in range(num_chunks)]

    assert torch.equal(merge_chunks(chunks, 1, num_rows, num_shards), x)
    assert len({chunk.shape for chunk in chunks}) == 1
    for chunk in chunks:
        for shard, rows in enumerate(chunk[0, :, 0].chunk(num_shards)):
            # Padding repeats row 0.
            assert set((rows[rows > 0] // get_shard_size(num_rows, num_shards)).tolist()) <= {shard}


OVERLAP_STEPS = [
    *STEPS,
    *[lambda layers, a, b: [layers.partial(a)]] * 2,
    *[lambda layers, a, b: [gated_mlp(layers, a.tanh())]] * 2,
    lambda layers, a, b: [layers.all_reduce(a)],
    lambda layers, a, b: [torch.addmm(b, a, layers.matrix)],
    lambda layers, a, b: [torch.addmm(layers.beta, a, layers.matrix)],
    lambda layers, a, b: [torch.cat((a[:, 4:], b.split(4, 1)[0]), 1)],
    # These mix tokens.
    lambda layers, a, b: [a @ (b.T @ a).tanh() / HIDDEN_SIZE],
    lambda layers, a, b: [torch.cat((a[1:], b[:1]))],
    lambda layers, a, b: [a + b[0]],
]


def check_random_graphs(overlap, seeds):
    for seed in seeds:
        options = {"split": seed % 2, "sharded": seed % 4 > 1, "num_chunks": 2 + seed % 5 % 3}
        try:
            result = overlap(create_random_model(seed, OVERLAP_STEPS), 2 + seed % 3, **options)
            assert result.outcome.rewrites
            assert result.after["start_collective"] == result.after["wait_collective"]
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.slow
def test_random_graphs_keep_their_values(overlap):
    check_random_graphs(overlap, range(8))


@pytest.mark.matrix
def test_many_random_graphs(overlap):
    check_random_graphs(overlap, range(8, 100))
