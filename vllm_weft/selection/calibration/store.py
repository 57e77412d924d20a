"""Keeps calibration's results in vLLM's cache, and remembers the tasks that killed a process."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import signal
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from vllm_weft import settings
from vllm_weft.log import logger
from vllm_weft.report import json_store
from vllm_weft.selection.calibration.measurement import Measurement
from vllm_weft.selection.calibration.task import Result, Task
from vllm_weft.selection.compiler import get_max_captured_tokens
from vllm_weft.selection.source_hash import describe_cpu_target, hash_sources

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_PACKAGES = "vllm", "torch", "triton", "flashinfer-python", "torch-npu", "triton-ascend"


class Crash(NamedTuple):
    feature: str
    is_alternative: bool


def _get_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _describe_device(device_type: str) -> object:
    if device_type == "cpu":
        return describe_cpu_target(), torch.cpu.get_capabilities(), torch.get_num_threads()
    name = torch.get_device_module(device_type).get_device_name()
    if device_type != "cuda":
        return name
    from cuda.bindings import driver

    num_sms = torch.cuda.get_device_properties().multi_processor_count
    return name, num_sms, driver.cuDriverGetVersion()[1]


def get_directory(config: "VllmConfig") -> Path:
    """Its name is a hash of what a result depends on, besides the task itself."""
    from vllm import envs

    model, parallel = config.model_config, config.parallel_config
    factors = (
        _describe_device(config.device_config.device_type),
        [_get_version(package) for package in _PACKAGES],
        hash_sources(),
        (settings.BACKEND.get(), settings.INT8_MIN_TOKENS.get()),
        (model.model, model.revision, model.dtype, model.quantization, model.max_model_len),
        (config.cache_config.cache_dtype, config.cache_config.block_size),
        (config.kernel_config.enable_flashinfer_autotune, config.attention_config.backend),
        (config.compilation_config.cudagraph_mode, get_max_captured_tokens(config)),
        (parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
        (parallel.data_parallel_size, parallel.data_parallel_size_local, parallel.all2all_backend),
        (parallel.enable_expert_parallel, parallel.disable_custom_all_reduce),
        (parallel.nnodes, parallel.nnodes > 1 and parallel.master_addr),
    )
    key = hashlib.sha256(repr(factors).encode()).hexdigest()[:16]
    return Path(envs.VLLM_CACHE_ROOT, "weft", key)


class Store:
    """One rank's results. Ranks and engines may share the directory."""

    def __init__(self, directory: Path, rank: int) -> None:
        self.directory, self._path = directory, directory / f"rank-{rank}.json"
        self._results: dict[str, Any] = json_store.load_record(self._path) or {}

    def get_result(self, task: Task, timeout: int) -> Result | None:
        """A task that a time limit interrupted runs again only under a higher `timeout`."""
        if (fields := self._results.get(repr(task))) is None:
            return None
        measurements = [Measurement(**entry) for entry in fields["measurements"]]
        result = Result(**fields | {"measurements": measurements})
        return None if result.timeout is not None and result.timeout < timeout else result

    def save_result(self, task: Task, result: Result) -> None:
        self._results[repr(task)] = json.loads(json.dumps(result, default=vars))
        json_store.save_record(self._path, self._results)

    def find_crashes(self) -> set[Crash]:
        """The tasks whose marker no living process has locked."""
        crashes = set()
        for path in self.directory.glob("running-*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError), path.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                crash = Crash(*json.load(file))
                if path.exists():  # Its task may have completed since the file was opened.
                    crashes.add(crash)
        return crashes

    @contextlib.contextmanager
    def mark_running(self, task: Task) -> Iterator[None]:
        """Leave a marker if the body raises or the process dies, unless the user stopped it."""
        path = self.directory / f"running-{uuid.uuid4().hex}.json"
        with contextlib.ExitStack() as stack:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(path.open("w"))
                fcntl.flock(file, fcntl.LOCK_EX)
                print(json.dumps(Crash(task.feature, task.is_alternative)), file=file, flush=True)
            except OSError as error:
                logger.warning("vllm-weft cannot write %s: %s", path, error)
            stack.enter_context(_delete_on_sigterm(path))
            try:
                yield
            except (KeyboardInterrupt, SystemExit):
                _delete_file(path)
                raise
            _delete_file(path)


def _delete_file(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def _delete_on_sigterm(path: Path) -> Iterator[None]:
    """vLLM's own handler raises `SystemExit`, but not every process has it at start-up."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def terminate(*_: Any) -> None:
        _delete_file(path)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
