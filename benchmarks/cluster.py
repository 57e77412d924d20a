"""Emulated hosts on one Linux machine: namespaces, joined by links whose rate can be limited.

Each host has its own network, processes and /dev/shm, and no route out of the cluster. The
namespaces have no names, and the kernel removes them when this process exits, however it exits.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

INTERFACE = "eth0"
_PROGRAMS = {"ip": "iproute2", "tc": "iproute2"} | dict.fromkeys(
    ("unshare", "nsenter", "taskset"), "util-linux"
)
# The first process of a host. It exits at the end of its input, which kills the host's others.
_INIT_COMMAND = (
    *("unshare", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c"),
    "mount -t tmpfs tmpfs /dev/shm && ip link set lo up && echo ready && exec cat",
)
# An idle link sends this much at once. It is one 64 KiB TCP segment with its packets' headers.
_BURST = "72kb"
_CLONE_NEWNET = 0x40000000


class ClusterUnavailableError(RuntimeError):
    """This machine, or this user, cannot create the namespaces or their links."""


@dataclass(frozen=True)
class Host:
    address: str
    cpus: Sequence[int]
    init_pid: int

    @property
    def env(self) -> dict[str, str]:
        """The variables that make vLLM and gloo use the host's link."""
        return {"VLLM_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": INTERFACE}

    def wrap_command(self, command: Sequence[str]) -> list[str]:
        """A command that runs `command` on this host."""
        return [
            *("nsenter", f"--target={self.init_pid}", "--net", "--pid", "--mount", "--wd"),
            *("taskset", "--cpu-list", ",".join(map(str, self.cpus)), *command),
        ]

    def run_command(self, command: str) -> str:
        """Run `command` in this host's network, and return its output."""
        arguments = ["nsenter", f"--target={self.init_pid}", "--net", *command.split()]
        result = subprocess.run(arguments, capture_output=True, text=True)
        if result.returncode:
            raise ClusterUnavailableError(f"`{command}` failed: {result.stderr.strip()}")
        return result.stdout

    def read_bytes_sent(self) -> int:
        (link,) = json.loads(self.run_command(f"ip -json -statistics link show {INTERFACE}"))
        return link["stats64"]["tx"]["bytes"]

    @contextlib.contextmanager
    def enter_network(self) -> Iterator[None]:
        """Give the calling thread, and processes that it starts, the host's network and CPUs."""
        previous_cpus = os.sched_getaffinity(0)
        with (
            Path("/proc/thread-self/ns/net").open() as previous_network,
            Path(f"/proc/{self.init_pid}/ns/net").open() as network,
        ):
            _set_network_namespace(network.fileno())
            try:
                os.sched_setaffinity(0, self.cpus)
                yield
            finally:
                _set_network_namespace(previous_network.fileno())
                os.sched_setaffinity(0, previous_cpus)


@dataclass(frozen=True)
class Cluster:
    hosts: Sequence[Host]

    def set_link_rate(self, mbit_per_s: int | None) -> None:
        """Limit the rate at which each host sends. None removes the limit."""
        qdisc = f"tbf rate {mbit_per_s}mbit burst {_BURST} limit 64mb" if mbit_per_s else "pfifo"
        for host in self.hosts:
            host.run_command(f"tc qdisc replace dev {INTERFACE} root {qdisc}")

    def get_node_flags(self, node_rank: int) -> list[str]:
        """vLLM's flags for the host `node_rank`."""
        return [
            f"--nnodes={len(self.hosts)}",
            f"--node-rank={node_rank}",
            f"--master-addr={self.hosts[0].address}",
            *(["--headless"] if node_rank else []),
        ]


def _set_network_namespace(file_descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(file_descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


@contextlib.contextmanager
def _create_host(address: str, cpus: Sequence[int]) -> Iterator[Host]:
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # In its own session it survives a Ctrl-C, so that the engines on it can shut down first.
    with subprocess.Popen(_INIT_COMMAND, text=True, start_new_session=True, **pipes) as process:
        if not process.stdout.readline():
            raise ClusterUnavailableError(f"creating namespaces failed: {process.stderr.read()}")
        (init,) = psutil.Process(process.pid).children()
        yield Host(address, cpus, init.pid)


@contextlib.contextmanager
def create_cluster(num_hosts: int) -> Iterator[Cluster]:
    """Hosts on one switch. They divide this process's CPUs, and share only if CPUs run out."""
    if os.geteuid():
        raise ClusterUnavailableError("network namespaces need root")
    for program, package in _PROGRAMS.items():
        if not shutil.which(program):
            raise ClusterUnavailableError(f"`{program}` is not installed; it is in {package}")
    cpus = sorted(os.sched_getaffinity(0))
    num_cpus_per_host = max(len(cpus) // num_hosts, 1)
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(_create_host("", cpus))
        switch.run_command("ip link add name bridge0 up type bridge")
        hosts = []
        for index in range(num_hosts):
            host_cpus = cpus[index * num_cpus_per_host % len(cpus) :][:num_cpus_per_host]
            host = stack.enter_context(_create_host(f"10.0.0.{index + 1}", host_cpus))
            switch.run_command(
                f"ip link add name port{index} up master bridge0 "
                f"type veth peer name {INTERFACE} netns {host.init_pid}"
            )
            host.run_command(f"ip address add {host.address}/24 dev {INTERFACE}")
            host.run_command(f"ip link set {INTERFACE} up")
            hosts.append(host)
        cluster = Cluster(hosts)
        cluster.set_link_rate(None)
        yield cluster
