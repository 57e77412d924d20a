"""A patch to vLLM's workers, which no platform hook receives, and their private scratch memory."""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

_workers: list["weakref.ref[Any]"] = []


@functools.cache
def patch_worker_init(on_created: Callable[[Any], None]) -> None:
    """Call `on_created(vllm_config)` as each worker is built, and keep it for `get_worker`."""
    from vllm.v1.worker.worker_base import WorkerBase

    initialize = WorkerBase.__init__

    @functools.wraps(initialize)
    def initialize_and_notify(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        _workers[:] = [weakref.ref(self)]
        on_created(self.vllm_config)

    WorkerBase.__init__ = initialize_and_notify


def get_worker() -> Any:
    """The latest worker of this process, or None."""
    return _workers[0]() if _workers else None


def list_decoder_modules() -> list[torch.nn.Module]:
    """The modules of the worker's model and drafter, without those of multimodal encoders."""
    if (worker := get_worker()) is None:
        return []
    has_drafter = worker.vllm_config.speculative_config and hasattr(worker, "get_draft_model")
    modules = {}
    for model in (worker.get_model(), worker.get_draft_model() if has_drafter else None):
        towers = tuple(f"{name}." for name in getattr(model, "_tower_model_names", ()))
        for name, module in () if model is None else model.named_modules():
            if not f"{name}.".startswith(towers):
                modules[module] = name
    return list(modules)


@contextlib.contextmanager
def autotune_flashinfer(num_tokens: int) -> Iterator[None]:
    """Let FlashInfer tune the kernels that the body calls, if vLLM has loaded it."""
    if "flashinfer.autotuner" not in sys.modules:
        yield
        return
    from vllm.utils.flashinfer import autotune

    with autotune(tuning_buckets=(num_tokens,), round_up=True):
        yield


@contextlib.contextmanager
def use_temporary_memory(device_type: str) -> Iterator[None]:
    """Afterwards, undo the growth of vLLM's and cuBLAS's workspaces and FlashInfer's tuning."""
    from vllm.v1.worker import workspace

    is_initialized = workspace.is_workspace_manager_initialized()
    buffers = workspace.current_workspace_manager()._current_workspaces if is_initialized else []
    initial_buffers = list(buffers)
    yield
    buffers[:] = initial_buffers
    # Ranks tune together later, and so must start with equal caches.
    if autotuner := sys.modules.get("flashinfer.autotuner"):
        autotuner.AutoTuner.get().clear_cache()
    if device_type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
    if device_type != "cpu":
        gc.collect()
        torch.get_device_module(device_type).empty_cache()
