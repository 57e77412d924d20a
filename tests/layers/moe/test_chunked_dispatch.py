"""The pipelined dispatch and combine on real ranks, against one rank that has every expert."""

import functools
import random
from unittest import mock

import pytest
import torch
from vllm.distributed import get_tp_group

from vllm_weft.layers.moe import chunked_dispatch
from vllm_weft.layers.moe.chunked_dispatch import ChunkedDispatch
from vllm_weft.layers.moe.expert_pipeline import compute_saved_fraction
from vllm_weft.ops.int8_groups import TOLERANCE

NUM_EXPERTS, TOP_K, HIDDEN_SIZE = 12, 2, 72
MATRICES = torch.randn(
    NUM_EXPERTS + 1, HIDDEN_SIZE, HIDDEN_SIZE - 8, generator=torch.Generator().manual_seed(0)
)


def compute_experts(is_local, x, topk_weights, topk_ids):
    outputs = torch.einsum("th,tkho->tko", x, MATRICES[topk_ids])
    return (outputs * (topk_weights * is_local[topk_ids])[..., None]).sum(1)


def run_step(sizes, num_chunks, by_owner=False, is_int8=False, max_expert=NUM_EXPERTS):
    """The relative error, the bytes sent, the bytes that owners need, and the order of events."""
    group = get_tp_group()
    rank, num_ranks = group.rank_in_group, group.world_size
    torch.manual_seed(rank)
    x, topk_weights = torch.randn(sizes[rank], HIDDEN_SIZE), torch.rand(sizes[rank], TOP_K)
    topk_ids = torch.rand(sizes[rank], max_expert).argsort()[:, :TOP_K].int()
    topk_ids[3::4] = -1  # Padding.
    is_owner = torch.arange(NUM_EXPERTS + 1) % num_ranks == torch.arange(num_ranks)[:, None]
    is_owner[:, -1] = False
    events, sent_rows, start_exchange = [], [], chunked_dispatch.start_exchange

    def start(communicator, messages, compute_result):
        sent_rows.append(sum(map(len, messages[0].inputs)))
        events.append("S")
        return start_exchange(
            communicator, messages, lambda: events.append("W") or compute_result()
        )

    def run_experts(*inputs):
        events.append("E")
        return compute_experts(is_owner[rank], *inputs)

    dispatch = ChunkedDispatch(group.device_communicator, num_chunks, is_int8)
    chunks = (
        dispatch.plan_by_owner(topk_ids, is_owner) if by_owner else dispatch.plan_broadcast(sizes)
    )
    inputs = x, topk_weights, topk_ids
    with mock.patch.object(chunked_dispatch, "start_exchange", start):
        actual = dispatch.run(chunks, inputs, run_experts, lambda: events.append("H"))
    expected = compute_experts(is_owner.any(0), *inputs)
    owners = [{expert % num_ranks for expert in row if expert >= 0} for row in topk_ids.tolist()]
    return {
        "error": ((actual - expected).norm() / expected.norm()).item(),
        "num_dispatched": sum(sent_rows[:num_chunks]),
        "num_needed": sum(len(ranks - {rank}) for ranks in owners),
        "events": "".join(events),
    }


@pytest.mark.slow
def test_every_message_is_in_flight_beside_compute(ranks):
    for result in ranks.run(2, run_step, [16, 16], 2):
        # Starts, waits, the shared expert and the routed experts.
        assert result["events"] == "SS HE WES WES E WW".replace(" ", "")
        assert result["error"] < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("by_owner", [False, True])
def test_random_steps_keep_their_values(ranks, by_owner):
    generator = random.Random(0)
    for _ in range(30):
        # An idle rank has one token. With two experts in use, some ranks receive nothing.
        sizes = generator.choices([1, 2, 3, 17, 40], k=generator.randint(2, 4))
        step = functools.partial(run_step, max_expert=generator.choice([TOP_K, NUM_EXPERTS]))
        results = ranks.run(len(sizes), step, sizes, generator.randint(1, 4), by_owner)

        for size, result in zip(sizes, results, strict=True):
            assert result["error"] < 1e-6, sizes
            expected = result["num_needed"] if by_owner else size * (len(sizes) - 1)
            assert result["num_dispatched"] == expected


@pytest.mark.slow
@pytest.mark.parametrize("by_owner", [False, True])
def test_int8_error_is_bounded(ranks, by_owner):
    for result in ranks.run(3, run_step, [20, 6, 9], 2, by_owner, True):
        assert 1e-4 < result["error"] < TOLERANCE / 2


def test_saved_fraction_equals_that_of_random_routing():
    topk_ids = torch.rand(20000, 32, generator=torch.Generator().manual_seed(0)).argsort()[:, :8]

    measured = (topk_ids >= 32 // 4).all(1).float().mean().item()

    assert compute_saved_fraction(32, 8, 4) == pytest.approx(measured, abs=0.005)
