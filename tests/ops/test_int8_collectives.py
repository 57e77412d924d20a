"""The int8 format at its limits, and the int8 collectives on real ranks."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from vllm.distributed import get_tp_group

from tests.ops.support import implementations
from vllm_weft.ops import async_collectives, collectives, int8_collectives
from vllm_weft.ops.int8_groups import GROUP_SIZE, INT8_MAX, TOLERANCE, quantize_int8, sum_int8
from vllm_weft.plugin.cpu.communicator import WeftCpuInt8Communicator

HIDDEN_SIZE, MIN_TOKENS = 3 * GROUP_SIZE, 2
QUANTIZERS = [target for target in implementations() if target.values[0] is quantize_int8]


def decode(quantized):
    return sum_int8.reference(*(tensor.cpu()[:, None] for tensor in quantized), torch.float32)


@pytest.mark.parametrize(("op", "kernels", "device"), QUANTIZERS)
def test_error_is_half_a_step_of_each_group_at_any_magnitude(op, kernels, device):
    torch.manual_seed(0)
    groups = torch.randn(8, 3, GROUP_SIZE) * torch.logspace(-25, 35, 24).view(8, 3, 1)
    groups[0, 0], groups[1, 1, 5] = 0, groups[1, 1, 5] * 1000

    decoded = decode(op.run_with(kernels, groups.flatten(1).to(device))).view_as(groups)

    steps = groups.abs().amax(2, keepdim=True) / INT8_MAX
    assert ((decoded - groups).abs() <= 0.505 * steps).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(("op", "kernels", "device"), QUANTIZERS)
def test_non_finite_value_affects_its_group_alone(op, kernels, device, value):
    x = torch.ones(2, HIDDEN_SIZE)
    x[1, GROUP_SIZE + 3] = value

    is_nan = decode(op.run_with(kernels, x.to(device))).isnan().view(2, 3, GROUP_SIZE)

    assert is_nan[1, 1].all() and is_nan.sum() == GROUP_SIZE


@contextlib.contextmanager
def enable_int8(shared_memory=False):
    """Yields the bytes of each message that this rank sends to the next."""
    group, sent = get_tp_group(), []
    communicator = copy.copy(group.device_communicator)
    communicator.__class__ = WeftCpuInt8Communicator
    communicator.segment = communicator.segment if shared_memory else None
    start_exchange, peer = communicator.start_exchange, (group.rank_in_group + 1) % group.world_size

    def record_exchange(messages, compute_result):
        sent.extend(message.inputs[peer].nbytes for message in messages)
        return start_exchange(messages, compute_result)

    communicator.start_exchange = record_exchange
    int8_collectives.configure(range(MIN_TOKENS, 100), HIDDEN_SIZE)
    try:
        with mock.patch.object(group, "device_communicator", communicator):
            yield sent
    finally:
        int8_collectives.configure(range(0), 0)


def create_input(rank, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank))


def run_asynchronously(x, kind):
    handle = async_collectives.start_collective(x, kind, [])
    return async_collectives.wait_collective(handle, x, kind, get_tp_group().world_size, [])[0]


def run_sums(num_tokens):
    """Each way to get the sum over the ranks."""
    group = get_tp_group()
    tp_size, x = group.world_size, create_input(group.rank_in_group, num_tokens, HIDDEN_SIZE)
    padded = torch.nn.functional.pad(x, (0, 0, 0, -num_tokens % tp_size))
    with enable_int8():
        shard = collectives.reduce_scatter_rows(x, tp_size)
        return [
            group.all_reduce(x),
            group.all_reduce(x[None])[0],
            run_asynchronously(x, "all_reduce"),
            collectives.all_gather_rows(shard, num_tokens),
            group.all_gather(shard, 0)[:num_tokens],
            run_asynchronously(run_asynchronously(padded, "reduce_scatter"), "all_gather")[
                :num_tokens
            ],
        ]


@pytest.mark.slow
@pytest.mark.parametrize("num_tokens", [2, 13])
@pytest.mark.parametrize("tp_size", [2, 3, 4])
def test_ranks_get_identical_values_near_the_sum(ranks, tp_size, num_tokens):
    first, *others = ranks.run(tp_size, run_sums, num_tokens)

    expected = sum(create_input(rank, num_tokens, HIDDEN_SIZE) for rank in range(tp_size))
    for index, actual in enumerate(first):
        assert 1e-4 < (actual - expected).norm() / expected.norm() < TOLERANCE / 3
        assert all(torch.equal(actual, results[index]) for results in others)


def count_int8_bytes(shape, dtype, shared_memory):
    with enable_int8(shared_memory) as sent:
        get_tp_group().all_reduce(torch.ones(shape, dtype=dtype))
    return sum(sent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "shared_memory", "expected"),
    [
        ((4, HIDDEN_SIZE), torch.bfloat16, False, 4 * (HIDDEN_SIZE + 3 * 2)),
        ((4, HIDDEN_SIZE), torch.bfloat16, True, 0),
        ((MIN_TOKENS - 1, HIDDEN_SIZE), torch.bfloat16, False, 0),
        ((4, GROUP_SIZE), torch.bfloat16, False, 0),
        ((4, HIDDEN_SIZE), torch.int32, False, 0),
    ],
)
def test_only_hidden_states_on_a_link_are_quantized(ranks, shape, dtype, shared_memory, expected):
    assert ranks.run(2, count_int8_bytes, shape, dtype, shared_memory) == [expected] * 2
