"""The cores and memory available to this process, and one rank's share of them."""

import ctypes
import math
import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor
from vllm.utils.cpu_resource_utils import LogicalCPUInfo

from vllm_weft.compat.vllm_cpu import get_num_local_replicas

_ROOT = Path("/")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
_HUGE_PAGE_BYTES = 2 << 20
_FRAME_WORDS = 1 << 14


def _read_fields(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _find_cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in both versions of the hierarchy."""
    for line in _read_fields(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / controllers
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def get_cpu_quota(root: Path = _ROOT) -> float:
    """The container's CPU quota, in cores."""
    quota = math.inf
    for group in _find_cgroups(root, "cpu"):
        limit = _read_fields(group / "cpu.max") or [
            *_read_fields(group / "cpu.cfs_quota_us"),
            *_read_fields(group / "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and limit[0].isdigit():
            quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def _read_memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the unreclaimable usage, in bytes, of each control group that has a limit.

    vLLM's helpers read only the root of the mount, and count the page cache as used.
    """
    for group in _find_cgroups(root, "memory"):
        limit = _read_fields(group / "memory.max") or _read_fields(group / "memory.limit_in_bytes")
        usage = _read_fields(group / "memory.current") or _read_fields(
            group / "memory.usage_in_bytes"
        )
        if not (limit and usage and limit[0].isdigit()):
            continue
        fields = _read_fields(group / "memory.stat")
        stats = dict(zip(fields[::2], map(int, fields[1::2]), strict=False))
        # Usage includes descendant groups. In cgroup v1, only the `total_` statistics do.
        page_cache = sum(
            stats.get(f"total_{name}", stats.get(name, 0))
            for name in ("active_file", "inactive_file")
        )
        # cgroup v1 also reports the limit of an ancestor that is outside the mount.
        limit_bytes = min(int(limit[0]), stats.get("hierarchical_memory_limit", sys.maxsize))
        yield limit_bytes, max(int(usage[0]) - page_cache, 0)


def get_available_memory(root: Path = _ROOT) -> int:
    """Bytes that can be allocated without swapping or meeting a container's limit."""
    headrooms = [limit - usage for limit, usage in _read_memory_limits(root)]
    return max(min([psutil.virtual_memory().available, *headrooms]), 0)


def compute_kv_cache_budget(utilization: float, num_ranks: int, root: Path = _ROOT) -> int:
    """One rank's share of `utilization` of the container's memory, less what the rank uses."""
    limits = [limit for limit, _ in _read_memory_limits(root)]
    total_memory = min([psutil.virtual_memory().total, *limits])
    return int(total_memory * utilization) // num_ranks - psutil.Process().memory_info().rss


def locate_rank_on_host(parallel_config: Any, local_rank: int) -> tuple[int, int]:
    """A worker's index among its host's ranks, over all data-parallel replicas, and their count."""
    replica = parallel_config.data_parallel_rank_local or 0
    num_replicas = max(get_num_local_replicas(parallel_config), replica + 1)
    ranks_per_replica = parallel_config.local_world_size
    return ranks_per_replica * replica + local_rank, ranks_per_replica * num_replicas


def get_rank_cores(cpus: Sequence[LogicalCPUInfo], rank: int, num_ranks: int) -> list[list[int]]:
    """A rank's physical cores, each as its logical CPUs. Ranks share only if cores run out."""
    by_core: dict[tuple[int, int], list[int]] = {}
    for cpu in cpus:
        by_core.setdefault((cpu.numa_node, cpu.physical_core), []).append(cpu.id)
    cores = [by_core[key] for key in sorted(by_core)]
    first = rank * len(cores) // num_ranks
    return cores[first : first + max(len(cores) // num_ranks, 1)]


def compute_default_kv_cache_bytes(available: int, request_bytes: int, max_requests: int) -> int:
    """A quarter of the memory, or more if the longest request needs it; never more than is usable.

    The rest stays for the machine's other work.
    """
    # One extra request covers the blocks that vLLM reserves.
    target_bytes = min(max(available // 4, 2 * request_bytes), (max_requests + 1) * request_bytes)
    return min(target_bytes, available * 4 // 5)


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the kernel and faulting them back in."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def reserve_frame_stack(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give everything that `function` calls one block of Python's frame stack.

    CPython keeps frames in 16 KiB blocks, and maps and unmaps one for each call that crosses a
    block's end. Where that end falls inside a layer, it costs a quarter of a decode step. A frame
    just over a power of two in size gets a block of twice that, whose other half is then free.
    """

    def in_large_frame(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    in_large_frame.__code__ = in_large_frame.__code__.replace(co_stacksize=_FRAME_WORDS)
    return in_large_frame


def use_huge_pages(tensors: Iterable[Tensor]) -> None:
    """Ask Linux to move tensors to huge pages, which a virtual machine can stream twice as fast.

    This is advice: it changes no address or value, and a failure is harmless. Before Linux 6.1
    the move happens in the background.
    """
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for begin, size in {(s.data_ptr(), s.nbytes()) for s in map(Tensor.untyped_storage, tensors)}:
        # Round outwards to page boundaries, since a weight may be smaller than a page.
        page_offset = begin % _HUGE_PAGE_BYTES
        for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):
            madvise(
                begin - page_offset,
                -(-(page_offset + size) // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES,
                advice,
            )
