"""Starts and stops the child processes that run vLLM, for commands, benchmarks and tests."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from vllm_weft.plugin.cpu.affinity import restore_affinity

# No usage reports, and ranks that connect over loopback.
LOOPBACK_ENV = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SHUTDOWN_TIMEOUT_S = 30
_LOG_TAIL_LENGTH = 30000


class EngineError(RuntimeError):
    """vLLM failed to start, or exited early."""


class EngineProcess(subprocess.Popen[str]):
    """A process that logs to `log_path`. Leaving its context stops it and its descendants.

    `verbose` also copies the log to standard error. With `new_session`, `stop` kills workers that
    outlived the process too, but a Ctrl-C in the terminal does not reach the process.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        log_path: Path,
        *,
        verbose: bool = False,
        new_session: bool = False,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.log_path, self._owns_process_group = log_path, new_session
        restore_affinity()  # The child inherits it.
        with log_path.open("w") as log:
            super().__init__(
                command,
                env=env,
                stdout=subprocess.PIPE if verbose else log,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=new_session,
                pass_fds=pass_fds,
            )
        self._log_thread = threading.Thread(target=self._copy_log, daemon=True)
        self._log_thread.start()

    def read_log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def create_error(self, summary: str) -> EngineError:
        return EngineError(f"{summary}. Its log ends with:\n{self.read_log()[-_LOG_TAIL_LENGTH:]}")

    def stop(self, request_shutdown: Callable[[], None] | None = None) -> None:
        """Call `request_shutdown` or send SIGTERM, wait for the exit, and kill what remains."""
        is_running = self.poll() is None
        descendants = psutil.Process(self.pid).children(recursive=True) if is_running else []
        (request_shutdown or self.terminate)()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(SHUTDOWN_TIMEOUT_S)
        self.kill()
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if self._owns_process_group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        self._log_thread.join(5)

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _copy_log(self) -> None:
        if self.stdout:
            with self.stdout, self.log_path.open("a", buffering=1) as log:
                for line in self.stdout:
                    log.write(line)
                    sys.stderr.write(line)


@contextlib.contextmanager
def start_server(
    model: str,
    flags: Sequence[str],
    env: Mapping[str, str],
    log_path: Path,
    *,
    timeout: float = math.inf,
    **process_options: Any,
) -> Iterator[str]:
    """Run `vllm serve` on a free loopback port, and yield its URL once it is healthy."""
    from vllm.utils.network_utils import get_open_port

    port = get_open_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += ["--host=127.0.0.1", f"--port={port}", *flags]
    with EngineProcess(command, env, log_path, **process_options) as process:
        wait_until_healthy(process, url, timeout)
        yield url


def wait_until_healthy(process: EngineProcess, url: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while process.poll() is None:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return
        if time.monotonic() > deadline:
            raise process.create_error(f"the server was not healthy within timeout={timeout} s")
        time.sleep(0.1)
    raise process.create_error(f"the server exited with status {process.returncode}")
