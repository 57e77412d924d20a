"""The communicator on real processes, over shared memory and over gloo."""

import functools
import multiprocessing
import os
import random
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import vllm.config  # noqa: F401  # Otherwise each forked rank imports it, for seconds.
from vllm.distributed.utils import set_gloo_backend_timeout

from tests.ops.support import DTYPES
from vllm_weft.ops.backends import cpu
from vllm_weft.ops.compare import assert_close
from vllm_weft.ops.rms_norm import npu_add_rms_norm_bias
from vllm_weft.plugin.cpu.communicator import WeftCpuCommunicator

needs_kernels = pytest.mark.skipif(bool(cpu.unavailable("cpu")), reason="the kernels are not built")


def _rank_main(job, rank, ranks, store, threads):
    torch.set_num_threads(threads)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=200), world_size=ranks, rank=rank
    )
    job(rank, ranks)


def run_ranks(job, ranks, tmp_path, threads=1):
    """The exit code of each rank. The server imports this module once and forks the ranks."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    processes = [
        context.Process(target=_rank_main, args=(job, rank, ranks, tmp_path / "store", threads))
        for rank in range(ranks)
    ]
    # Ranks outnumber cores here, so their idle threads must not spin.
    with mock.patch.dict(os.environ, OMP_WAIT_POLICY="passive"):
        for process in processes:
            process.start()
    for process in processes:
        process.join(240)
        process.kill()
    return [process.exitcode for process in processes]


def connect(transport="shared memory", device_group=None):
    """With "gloo", the last rank behaves as if it were on another host."""
    is_remote = transport == "gloo" and dist.get_rank() == dist.get_world_size() - 1
    with mock.patch("os.readlink", return_value="another file") if is_remote else nullcontext():
        return WeftCpuCommunicator(dist.group.WORLD, None, device_group or dist.group.WORLD, "tp:0")


def check_all_collectives(communicator, rank, ranks, shapes):
    torch.manual_seed(0)
    for (tokens, width), dtype in ((shape, dtype) for shape in shapes for dtype in DTYPES):
        # Small integers add exactly in any order and dtype.
        terms = torch.randint(-8, 9, (ranks, tokens, width + 1)).to(dtype)[..., 1:]
        x, total = terms[rank], terms.sum(0)
        before, rows = x.clone(), -(-tokens // ranks)

        def get_shard(full, rows=rows):
            return torch.cat((full, full.new_zeros(ranks, full.shape[1])))[rank * rows :][:rows]

        assert torch.equal(communicator.all_reduce(x), total)
        assert torch.equal(communicator.reduce_scatter_rows(x), get_shard(total))
        assert torch.equal(communicator.all_gather_rows(get_shard(total), tokens), total)
        for dim in (0, -1):
            assert torch.equal(communicator.all_gather(x, dim), torch.cat(list(terms), dim))
            repeated = torch.cat([x * n for n in range(ranks)], dim)
            assert torch.equal(communicator.reduce_scatter(repeated, dim), total * rank)

        sizes = [0] * (ranks - 2) + [tokens - tokens // 3, tokens // 3]
        part = total.split(sizes)[rank]
        assert torch.equal(communicator.reduce_scatterv(x, 0, sizes), part)
        floats, integers = communicator.all_gatherv([part, part.long()], 0, sizes)
        assert torch.equal(floats, total) and torch.equal(integers, total.long())

        residual, gamma = torch.randn(tokens, width).to(dtype), torch.randn(width).to(dtype)
        for scale in (1.0, 0.22):
            y, after = communicator.reduce_scatter_norm_gather(
                x, get_shard(residual), gamma, 1e-5, scale
            )
            expected, _, added = npu_add_rms_norm_bias.reference(
                total * scale, residual, gamma, None, 1e-5
            )
            assert_close(y, expected)
            assert torch.equal(after, get_shard(added))
        assert torch.equal(x, before)
    assert communicator.all_reduce(torch.tensor([2**40])).item() == ranks * 2**40


def _run_over_shared_memory(rank, ranks):
    communicator = connect()
    assert communicator.segment
    # The last two span many chunks, and have rows wider than a chunk.
    shapes = [(0, 8), (1, 64), (3, 769), (5, 1), (16, 512), (401, 1000), (1, 140_000)]
    check_all_collectives(communicator, rank, ranks, shapes)
    check_asynchronous_collectives(communicator, rank, ranks)


@needs_kernels
@pytest.mark.parametrize(("ranks", "threads"), [(2, 2), (3, 1), (4, 1)])
def test_shared_memory(ranks, threads, tmp_path):
    assert run_ranks(_run_over_shared_memory, ranks, tmp_path, threads) == [0] * ranks


def check_asynchronous_collectives(communicator, rank, world_size):
    """Many in flight, some of equal size, with blocking ones between, awaited in any order."""
    shared_rng, pending = random.Random(0), []
    torch.manual_seed(0)
    for _ in range(40):
        num_tokens = shared_rng.choice([1, 5, 5, 700])
        terms = torch.randint(-8, 9, (world_size, num_tokens, 256)).float()
        total, shard_size = terms.sum(0), -(-num_tokens // world_size)
        shard = torch.cat((total, total.new_zeros(world_size, 256)))[rank * shard_size :]
        shard = shard[:shard_size]
        start, arguments, expected = shared_rng.choice(
            [
                (communicator.start_all_reduce, [terms[rank]], total),
                (communicator.start_reduce_scatter_rows, [terms[rank]], shard),
                (communicator.start_all_gather_rows, [shard, num_tokens], total),
            ]
        )
        pending.append((start(*arguments), expected))
        if shared_rng.random() < 0.2:
            assert torch.equal(communicator.all_reduce(terms[rank]), total)
    random.Random(rank).shuffle(pending)
    for collective, expected in pending:
        assert torch.equal(collective.wait(), expected)


def _run_with_remote_rank(rank, ranks):
    communicator = connect("gloo")
    assert communicator.segment is None
    check_all_collectives(communicator, rank, ranks, [(0, 8), (1, 64), (5, 769)])
    check_asynchronous_collectives(communicator, rank, ranks)
    # The sum is 258 in fp32. In bf16, 256 + 1 rounds to 256.
    x = torch.full((ranks, 1), 256 if rank == 0 else 2 / (ranks - 1), dtype=torch.bfloat16)
    assert communicator.reduce_scatter_rows(x).item() == 258


@pytest.mark.parametrize("world_size", [2, 3])
def test_all_use_gloo_if_one_rank_cannot_reach_the_segment(world_size, tmp_path):
    assert run_ranks(_run_with_remote_rank, world_size, tmp_path) == [0] * world_size


def _run_out_of_memory(rank, ranks):
    with mock.patch("os.posix_fallocate", side_effect=OSError("No space left on device")):
        communicator = connect()
    assert communicator.segment is None
    assert communicator.all_reduce(torch.ones(1)).item() == ranks


def test_all_use_gloo_if_memory_runs_out(tmp_path):
    assert run_ranks(_run_out_of_memory, 2, tmp_path) == [0, 0]


def _run_until_rank_is_killed(rank, ranks):
    communicator = connect()
    file = communicator.segment.link[2]
    status = os.fstat(file)
    assert stat.S_IMODE(status.st_mode) == 0o600
    assert status.st_nlink == 0, "a segment with a name would outlive a crash"
    assert str(Path(f"/proc/self/fd/{file}").readlink()).startswith("/memfd:")
    communicator.all_reduce(torch.ones(8))
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="rank 0 died"):
        communicator.all_reduce(torch.ones(8))
    assert time.monotonic() - start < 60, "it waited for the timeout"


@needs_kernels
def test_a_dead_rank_is_an_error_on_the_others(tmp_path):
    assert run_ranks(_run_until_rank_is_killed, 3, tmp_path) == [-signal.SIGKILL, 0, 0]


COLLECTIVES = {
    "all_reduce": lambda c, x: c.all_reduce(x),
    "reduce_scatter_norm_gather": lambda c, x: c.reduce_scatter_norm_gather(
        x, x[: len(x) // c.world_size], None, 1e-5
    ),
    "start_all_reduce": lambda c, x: c.start_all_reduce(x).wait(),
    "start_reduce_scatter_rows": lambda c, x: c.start_reduce_scatter_rows(x).wait(),
    "start_all_gather_rows": lambda c, x: c.start_all_gather_rows(x, len(x)).wait(),
}
TIMEOUT_S = 2


def _run_with_failed_rank(transport, failure, rank, world_size):
    """Rank 0 fails. A failed group stays unusable, so each collective has its own."""
    # With a dead rank, the test's own limit is far below the timeout.
    timeout = timedelta(seconds=TIMEOUT_S if failure == signal.SIGSTOP else 200)
    communicators = [connect(transport, _create_group(timeout)) for _ in COLLECTIVES]
    assert all(
        bool(communicator.segment) == (transport != "gloo") for communicator in communicators
    )
    survivors = dist.new_group(list(range(1, world_size)))
    process_ids = [None] * world_size
    dist.all_gather_object(process_ids, os.getpid())
    dist.barrier()
    if rank == 0:
        os.kill(os.getpid(), failure)

    def check_error(communicator, collective):
        start = time.monotonic()
        with pytest.raises(RuntimeError, match=r"died|did not join a collective within 2 seconds"):
            collective(communicator, torch.ones(6, 8))
        assert time.monotonic() - start < 60

    try:
        with ThreadPoolExecutor(len(COLLECTIVES)) as pool:
            list(pool.map(check_error, communicators, COLLECTIVES.values()))
        dist.barrier(survivors)
    finally:
        if failure == signal.SIGSTOP and rank == 1:
            os.kill(process_ids[0], signal.SIGKILL)


def _create_group(timeout):
    """The short timeout starts after the ranks have connected."""
    group = dist.new_group()
    set_gloo_backend_timeout(group, timeout)
    return group


@pytest.mark.parametrize("failure", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "stalled"])
@pytest.mark.parametrize(
    ("transport", "world_size"),
    [pytest.param("shared memory", 3, marks=needs_kernels), ("gloo", 2), ("gloo", 3)],
)
def test_failed_rank_raises_on_the_others(transport, world_size, failure, tmp_path):
    job = functools.partial(_run_with_failed_rank, transport, failure)
    assert run_ranks(job, world_size, tmp_path) == [-signal.SIGKILL] + [0] * (world_size - 1)


def _run_with_mismatched_sizes(rank, ranks):
    communicator = connect()
    with pytest.raises(RuntimeError, match="passed different sizes"):
        communicator.all_reduce(torch.ones(8 + rank))


@needs_kernels
def test_mismatched_sizes_raise_on_each_rank(tmp_path):
    assert run_ranks(_run_with_mismatched_sizes, 2, tmp_path) == [0, 0]


def _run_with_mismatched_sizes_over_gloo(rank, world_size):
    communicator = connect("gloo", _create_group(timedelta(seconds=TIMEOUT_S)))
    with pytest.raises(RuntimeError, match=f"from rank {1 - rank} of {32 + 4 * rank} bytes failed"):
        communicator.all_reduce(torch.ones(8 + rank))


def test_mismatched_sizes_over_gloo_raise_on_each_rank(tmp_path):
    assert run_ranks(_run_with_mismatched_sizes_over_gloo, 2, tmp_path) == [0, 0]
