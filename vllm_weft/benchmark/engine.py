"""A vLLM engine in a child process, with its own environment variables and log."""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_weft import settings
from vllm_weft.benchmark.process import LOOPBACK_ENV, EngineError, EngineProcess

_ARGPARSE_EXIT_STATUS = 2
# pydantic puts a header before an error's message, and the whole input after it.
_PYDANTIC_NOISE = re.compile(r"ValidationError: \d+ validation .*| \[type=\w+, input_value=.*")
# The stages of a start-up, each with the pattern of the log line that begins it.
_STAGES = {
    "Importing vLLM": "",
    "Reading the model's config": "Platform plugin|Resolved architecture",
    "Starting the workers": "Initializing a V1 LLM engine",
    "Loading the weights": "Starting to load model|Loading model from scratch|Loading safetensors",
    "Preparing the model": "Loading weights took|Model loading took",
    "Compiling; later starts use the cache": "Starting torch.compile|Dynamo bytecode transform",
    "Warming up": "torch.compile took|Directly load AOT compilation",
    "Capturing CUDA graphs": "Capturing CUDA graphs",
}


class EngineFlagError(EngineError):
    """vLLM's argument parser rejected one of the engine flags."""


@dataclass(frozen=True)
class EngineSpec:
    model: str
    # vLLM's engine flags. A later flag overrides an earlier one.
    flags: list[str]
    env: dict[str, str] = field(default_factory=dict)
    # The KV cache's capacity, for engines that share a device.
    num_kv_tokens: int | None = None
    # Whether to copy vLLM's log to standard error.
    verbose: bool = False


def read_report(path: Path) -> list[dict[str, Any]]:
    """The records in a `VLLM_WEFT_REPORT` file; none if it does not exist."""
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Engine(contextlib.AbstractContextManager["Engine"]):
    """Starts in the background. `call` waits for start-up and runs a method of `driver.Driver`."""

    def __init__(self, spec: EngineSpec, on_stage: Callable[[str], None] | None = None) -> None:
        """`on_stage` gets each stage of the start-up, while the first `call` waits."""
        self._on_stage, self._pending_stages = on_stage, list(_STAGES)
        self.start_time = time.time()
        self._directory = tempfile.TemporaryDirectory(prefix="vllm-weft-")
        self._report_path = Path(self._directory.name, "report.jsonl")
        self._report_path.touch()
        self._pipe, child_pipe = multiprocessing.Pipe()
        env = LOOPBACK_ENV | os.environ | spec.env | {settings.REPORT.name: str(self._report_path)}
        _enable_bytecode_cache(env, Path(self._directory.name, "bytecode"))
        with child_pipe:
            self._process = EngineProcess(
                [sys.executable, "-m", f"{__package__}.driver", str(child_pipe.fileno())],
                env,
                Path(self._directory.name, "log"),
                verbose=spec.verbose,
                pass_fds=[child_pipe.fileno()],
            )
        self._pipe.send(spec)

    def call(self, method: str, *args: Any) -> Any:
        with contextlib.suppress(EOFError, ConnectionError):
            self._pipe.send((method, args))
            # A worker that vLLM forked can keep the pipe open after the child has exited.
            while not self._pipe.poll(0.5) and self._process.poll() is None:
                self._report_stages()
            if self._pipe.poll():
                self._on_stage = None
                return self._pipe.recv()
        self._stop()
        status = self._process.returncode
        error_type = EngineFlagError if status == _ARGPARSE_EXIT_STATUS else EngineError
        cause = _extract_errors(self._process.read_log())
        raise error_type(cause or f"the engine exited with status {status}")

    @property
    def report(self) -> list[dict[str, Any]]:
        return read_report(self._report_path)

    def __exit__(self, *_: object) -> None:
        self._stop()
        if path := settings.REPORT.get():
            with path.open("ab") as file:
                file.write(self._report_path.read_bytes())
        self._directory.cleanup()

    def _report_stages(self) -> None:
        if self._on_stage:
            log = self._process.read_log()
            for stage in [name for name in self._pending_stages if re.search(_STAGES[name], log)]:
                del self._pending_stages[: self._pending_stages.index(stage) + 1]
                self._on_stage(stage)

    def _stop(self) -> None:
        self._process.stop(request_shutdown=self._pipe.close)


def _enable_bytecode_cache(env: dict[str, str], directory: Path) -> None:
    """Let the engine's processes share bytecode in `directory`, if vLLM has none and gets none."""
    spec = importlib.util.find_spec("vllm")
    has_bytecode = spec and spec.cached and Path(spec.cached).exists()
    if not has_bytecode and env.pop("PYTHONDONTWRITEBYTECODE", ""):
        env["PYTHONPYCACHEPREFIX"] = str(directory)


def _extract_errors(log: str) -> str:
    """The first and last errors in `log`: a worker's error precedes the errors that it causes."""
    log = _PYDANTIC_NOISE.sub("", log)
    errors = re.findall(r"(?:\b[\w.]*(?:Error|Exception)|: error|  Value error)[:,] .*", log)
    errors = [error for error in errors if "See root cause above" not in error] or errors
    # With no accelerator, vLLM's own error does not say that it needs the plugin.
    messages = errors[:1] + errors[-1:] + re.findall("vllm-weft is off.*", log)[:1]
    prefix = re.compile(r"^\W*(ValueError:|Value error,)?\s*")
    return "\n".join(dict.fromkeys(prefix.sub("", message) for message in messages))
