"""Sets up the memory that csrc/cpu/collectives.cpp works on.

The segment is an anonymous file that the first rank makes and the others open through /proc. It
has no name that could outlive a crash, only its user can open it, and /dev/shm does not limit it.
"""

import contextlib
import fcntl
import mmap
import os
import secrets
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_weft.ops import backend_registry

_PAGE_BYTES = 4096
# What a rank writes in one round, for each of its threads: small enough to stay in cache.
_ROUND_BYTES = 256 << 10
_MIN_SLOT_BYTES = 64 << 10


@dataclass
class Segment:
    memory: Tensor
    # The rank, world size, file descriptor, and timeout in seconds.
    link: list[int]
    slot_bytes: int

    def close(self) -> None:
        """Release this rank's lock, which signals its exit to waiting ranks."""
        os.close(self.link[2])


def _all_gather_object(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _create_memfd(name: str, size: int) -> int:
    file = os.memfd_create(name)
    try:
        os.fchmod(file, 0o600)
        # Allocating the pages now turns a lack of memory into an error rather than a later SIGBUS.
        os.posix_fallocate(file, 0, size)
    except OSError:
        os.close(file)
        raise
    return file


def _open_memfd(path: str, name: str) -> int:
    # On another host, or in another container, the same path is some other file.
    if name not in os.readlink(path):
        raise FileNotFoundError(path)
    return os.open(path, os.O_RDWR)


def connect(group: dist.ProcessGroup, timeout_seconds: int) -> Segment | None:
    """A segment if every rank of the group can map it, else None on every rank."""
    rank, world_size = group.rank(), group.size()
    is_supported = hasattr(os, "memfd_create") and not backend_registry.unavailable("cpu", "cpu")
    num_threads = min(_all_gather_object(torch.get_num_threads() if is_supported else 0, group))
    if not num_threads:
        return None
    slot_bytes = (
        max(_ROUND_BYTES * num_threads // world_size, _MIN_SLOT_BYTES) // _PAGE_BYTES * _PAGE_BYTES
    )
    size = world_size * _PAGE_BYTES + 2 * world_size * world_size * slot_bytes

    file = address = segment = None
    if rank == 0:
        name = f"vllm-weft-{secrets.token_hex(16)}"
        with contextlib.suppress(OSError):
            file = _create_memfd(name, size)
            address = f"/proc/{os.getpid()}/fd/{file}", name
    if address := _all_gather_object(address, group)[0]:
        with contextlib.suppress(OSError):
            file = _open_memfd(*address) if file is None else file
            memory = torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
            segment = Segment(memory, [rank, world_size, file, timeout_seconds], slot_bytes)
    if all(_all_gather_object(segment is not None, group)):
        return segment
    if file is not None:
        os.close(file)
    return None
