import os
import signal
import socket
import sys
import time

import psutil
import pytest

from vllm_weft.benchmark import process as process_module
from vllm_weft.benchmark.process import EngineError, EngineProcess, wait_until_healthy

# Starts a worker that outlives its parent, and logs the worker's PID.
START_WORKER = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.{handler})
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid, flush=True)
time.sleep({seconds})
"""


@pytest.fixture
def start_process(tmp_path):
    return lambda code, **options: EngineProcess(
        [sys.executable, "-c", code], os.environ, tmp_path / "log", **options
    )


@pytest.fixture
def unserved_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def wait_until(predicate, timeout=30):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("handler", "expected_signal"), [("SIG_DFL", signal.SIGTERM), ("SIG_IGN", signal.SIGKILL)]
)
def test_exit_stops_the_process_and_its_workers(
    start_process, monkeypatch, handler, expected_signal
):
    monkeypatch.setattr(process_module, "SHUTDOWN_TIMEOUT_S", 1)
    with start_process(START_WORKER.format(handler=handler, seconds=60)) as process:
        wait_until(process.read_log)

    assert process.returncode == -expected_signal
    wait_until(lambda: has_exited(int(process.read_log())))


def test_new_session_kills_workers_that_outlive_the_process(start_process):
    code = START_WORKER.format(handler="SIG_DFL", seconds=0)
    with start_process(code, new_session=True) as process:
        process.wait()
        worker_pid = int(process.read_log())
        assert not has_exited(worker_pid)

    wait_until(lambda: has_exited(worker_pid))


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_copies_the_log_to_standard_error(start_process, capsys, verbose):
    with start_process("raise SystemExit('message')", verbose=verbose) as process:
        process.wait()

    assert (process.read_log(), capsys.readouterr().err) == ("message\n", "message\n" * verbose)


@pytest.mark.parametrize(
    ("code", "timeout", "message"),
    [
        ("raise SystemExit('cause')", 30, "exited with status 1. Its log ends with:\ncause"),
        ("import time; time.sleep(60)", 0.2, "not healthy within timeout=0.2 s"),
    ],
)
def test_failed_server_start_is_reported(start_process, unserved_url, code, timeout, message):
    with start_process(code) as process, pytest.raises(EngineError, match=message):
        wait_until_healthy(process, unserved_url, timeout)
