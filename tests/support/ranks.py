"""Processes that form real tensor-parallel groups of any size, and run functions on them."""

import multiprocessing.connection
import tempfile
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

TIMEOUT = 300


class RankPool:
    def __init__(self, world_size: int) -> None:
        self.world_size, self.processes = world_size, []

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.directory = tempfile.TemporaryDirectory()
        self.pipes, child_pipes = zip(
            *(context.Pipe() for _ in range(self.world_size)), strict=True
        )
        self.processes = [
            context.Process(
                target=_serve, args=(rank, self.world_size, self.directory.name, child_pipe)
            )
            for rank, child_pipe in enumerate(child_pipes)
        ]
        for process, child_pipe in zip(self.processes, child_pipes, strict=True):
            process.start()
            child_pipe.close()

    def run(self, tp_size: int, function: Callable[..., Any], *args: Any) -> list[Any]:
        """The result of `function(*args)` on each rank of a group of `tp_size` ranks."""
        if not self.processes:
            self._start()
        for pipe in self.pipes[:tp_size]:
            pipe.send_bytes(cloudpickle.dumps((tp_size, function, args)))
        results = {}
        while waiting := [pipe for pipe in self.pipes[:tp_size] if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            error, result = cloudpickle.loads(ready[0].recv_bytes()) if ready else ("timed out", 0)
            if error:
                # The others may be stuck in a collective.
                self.close()
                raise AssertionError(error)
            results[ready[0]] = result
        return [results[pipe] for pipe in self.pipes[:tp_size]]

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []


def _serve(rank: int, world_size: int, directory: str, pipe: Any) -> None:
    import torch
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.plugins import load_general_plugins

    torch.set_num_threads(1)
    load_general_plugins()
    groups = {}
    with set_current_vllm_config(VllmConfig()):
        parallel_state.init_distributed_environment(
            world_size, rank, f"file://{directory}/store", rank, "gloo"
        )
        for tp_size in range(2, world_size + 1):
            members = [list(range(tp_size)), *([other] for other in range(tp_size, world_size))]
            groups[tp_size] = parallel_state.init_model_parallel_group(
                members, rank, "gloo", group_name="tp"
            )
    while True:
        tp_size, function, args = cloudpickle.loads(pipe.recv_bytes())
        parallel_state._TP = groups[tp_size]
        try:
            reply = None, function(*args)
        except BaseException:
            reply = f"on rank {rank}:\n{traceback.format_exc()}", None
        pipe.send_bytes(cloudpickle.dumps(reply))
