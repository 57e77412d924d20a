"""Sizing from containers' limits, on control-group files that the tests write."""

import math
import resource
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.config import ParallelConfig
from vllm.utils.cpu_resource_utils import LogicalCPUInfo

from vllm_weft.plugin.cpu import resources

MIB, GIB = 1 << 20, 1 << 30
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.current": "1\n",
    "sys/fs/cgroup/pod/box/memory.max": f"{100 * MIB}\n",
    "sys/fs/cgroup/pod/box/memory.current": f"{90 * MIB}\n",
    "sys/fs/cgroup/pod/box/memory.stat": f"anon 5\nactive_file {MIB}\ninactive_file {2 * MIB}\n",
}
# Docker mounts the container's own group as the root.
VERSION_1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "150000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{100 * MIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{90 * MIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file {3 * MIB}\n",
}
V1_UNLIMITED = 2**63 - 4096
# Each has a limit of 8 GiB and a usage of 7 GiB, of which 6 GiB is page cache.
LIMITED_TO_8_GIB = {
    "v1 parent": {
        "proc/self/cgroup": "5:memory:/pod/container",
        "sys/fs/cgroup/memory/pod/memory.limit_in_bytes": 8 * GIB,
        "sys/fs/cgroup/memory/pod/memory.usage_in_bytes": 7 * GIB,
        "sys/fs/cgroup/memory/pod/memory.stat": f"inactive_file 0\ntotal_inactive_file {6 * GIB}",
        "sys/fs/cgroup/memory/pod/container/memory.limit_in_bytes": V1_UNLIMITED,
        "sys/fs/cgroup/memory/pod/container/memory.usage_in_bytes": 7 * GIB,
    },
    "v1 parent outside the mount": {
        "proc/self/cgroup": "5:memory:/pod/container",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": V1_UNLIMITED,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 7 * GIB,
        "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {8 * GIB}\n"
        f"active_file {6 * GIB}\ntotal_active_file {6 * GIB}",
    },
    "v2": {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": 8 * GIB,
        "sys/fs/cgroup/memory.current": 7 * GIB,
        "sys/fs/cgroup/memory.stat": f"active_file {GIB}\ninactive_file {5 * GIB}",
    },
}


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(content))


@pytest.mark.parametrize("layout", LIMITED_TO_8_GIB)
def test_an_8_gib_container_on_a_512_gib_host(layout, tmp_path, monkeypatch):
    host_memory = SimpleNamespace(total=512 * GIB, available=500 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host_memory)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GIB))
    assert resources.compute_kv_cache_budget(0.5, 1, tmp_path) == 255 * GIB

    write_files(tmp_path, LIMITED_TO_8_GIB[layout])

    assert resources.get_available_memory(tmp_path) == 7 * GIB
    assert resources.compute_kv_cache_budget(0.5, 1, tmp_path) == 3 * GIB
    assert resources.compute_kv_cache_budget(0.5, 2, tmp_path) == GIB


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_container_limits(files, tmp_path):
    write_files(tmp_path, files)
    assert resources.get_cpu_quota(tmp_path) == 1.5
    assert resources.get_available_memory(tmp_path) == 13 * MIB


def test_no_container(tmp_path):
    assert resources.get_cpu_quota(tmp_path) == math.inf
    assert resources.get_available_memory(tmp_path) > 100 * MIB


@settings(derandomize=True, database=None)
@given(cores=st.integers(1, 24), ranks=st.integers(1, 30))
def test_ranks_get_equal_shares_and_overlap_only_if_they_must(cores, ranks):
    cpus = [LogicalCPUInfo(cpu, cpu % cores, 0) for cpu in range(2 * cores)]
    shares = [resources.get_rank_cores(cpus, rank, ranks) for rank in range(ranks)]
    assert {len(share) for share in shares} == {max(cores // ranks, 1)}
    taken = [tuple(core) for share in shares for core in share]
    assert len(set(taken)) == min(len(taken), cores)


@pytest.mark.parametrize(
    ("tp_size", "dp_size", "num_hosts"), [(4, 1, 1), (4, 1, 2), (2, 4, 2), (2, 2, 4), (1, 4, 2)]
)
def test_ranks_are_numbered_within_their_host(tp_size, dp_size, num_hosts):
    ranks_per_host = tp_size * dp_size // num_hosts
    config = ParallelConfig()
    config.world_size, config.data_parallel_size, config.nnodes = tp_size, dp_size, num_hosts
    config.data_parallel_size_local = max(ranks_per_host // tp_size, 1)
    locations = []
    for replica in range(config.data_parallel_size_local):
        config.data_parallel_rank_local = replica
        local_ranks = range(config.local_world_size)
        locations += [resources.locate_rank_on_host(config, rank) for rank in local_ranks]

    assert locations == [(index, ranks_per_host) for index in range(ranks_per_host)]


def test_a_rank_stays_on_one_numa_node():
    cpus = [LogicalCPUInfo(cpu, cpu, cpu % 2) for cpu in range(8)]
    assert resources.get_rank_cores(cpus, 1, 2) == [[1], [3], [5], [7]]


@pytest.mark.parametrize(
    ("one_request", "max_requests", "expected"),
    [(10, 100, 250), (10, 3, 40), (200, 100, 400), (900, 100, 800)],
)
def test_default_kv_cache(one_request, max_requests, expected):
    assert resources.compute_default_kv_cache_bytes(1000, one_request, max_requests) == expected


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no such pages"
)
def test_huge_pages_are_requested_and_change_no_value():
    tensor = torch.arange(16 * MIB, dtype=torch.int32)

    resources.use_huge_pages([tensor[5:9], torch.empty(0), torch.ones(3)])

    assert torch.equal(tensor, torch.arange(16 * MIB, dtype=torch.int32))
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not (first := line.split()[0]).endswith(":"):
            begin, end = (int(address, 16) for address in first.split("-"))
        elif first == "VmFlags:" and begin <= tensor[-1].data_ptr() < end:
            flags = line.split()
    assert "hg" in flags


def test_calls_at_any_depth_map_no_memory_for_their_frames():
    calls = 50

    def most_page_faults(depth):
        if not depth:
            return 0
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(calls):
            most_page_faults(0)
        here = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
        return max(here, most_page_faults(depth - 1))

    assert resources.reserve_frame_stack(most_page_faults)(depth=600) < calls // 2
