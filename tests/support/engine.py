"""Runs real vLLM engines in child processes with isolated caches, and reads their reports."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import requests

from tests.support.models import Completion
from tests.support.simulator import assert_all_kernels_ran
from vllm_weft.benchmark import engine
from vllm_weft.benchmark.process import EngineProcess, start_server

ROOT = Path(__file__).parents[2]
# Shared by engines, since on a miss vLLM inspects the model class in a new interpreter.
MODEL_INFO_CACHE = ROOT / ".pytest_cache" / "modelinfos"
START_TIMEOUT = 1200
NUM_OUTPUT_TOKENS = 4
# No test may depend on this machine's speed.
CALIBRATION_ENV = {"VLLM_WEFT_PLAN": "untimed", "VLLM_WEFT_CALIBRATION_TIMEOUT": "3000"}
SMALL_ENGINE = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 32 << 20,
    "enable_prefix_caching": False,
}


class Report(list[dict[str, Any]]):
    def get_record(self, pass_name: str, num_tokens: int, rank: int = 0) -> dict[str, Any]:
        """The record of `pass_name` for the compile range that contains `num_tokens`."""
        (record,) = (
            record
            for record in self
            if (record["pass"], record["rank"]) == (pass_name, rank)
            and record["range"][0] <= num_tokens <= record["range"][1]
        )
        return record


def read_report(path: Path) -> Report:
    return Report(engine.read_report(path))


@dataclass
class EngineRun:
    result: Any
    report: Report
    log: str


def get_python_path() -> str:
    return os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])


def _create_env(directory: Path, env: dict[str, str] | None, cache: Path | None) -> dict[str, str]:
    cache = cache or directory / "cache"
    cache.mkdir(parents=True, exist_ok=True)
    MODEL_INFO_CACHE.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (cache / "modelinfos").symlink_to(MODEL_INFO_CACHE)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("VLLM_WEFT_")}
    return inherited | {
        "PYTHONPATH": get_python_path(),
        "VLLM_CACHE_ROOT": str(cache),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "VLLM_WEFT_REPORT": str(directory / "report"),
        **CALIBRATION_ENV,
        **(env or {}),
    }


def start_engine_process(
    command: list[str], directory: Path, env: dict[str, str] | None, cache: Path | None
) -> EngineProcess:
    """Start a process that writes `directory`/log and `directory`/report."""
    env = _create_env(directory, env, cache)
    return EngineProcess(command, env, directory / "log", new_session=True)


def run_engine(
    model: Path | str,
    job: Callable[[Any], Any],
    *,
    env: dict[str, str] | None = None,
    cache: Path | None = None,
    timeout: float = START_TIMEOUT,
    **engine_args: Any,
) -> EngineRun:
    """Start an `LLM` and run `job(llm)`. Runs that share `cache` can start warm."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        arguments = SMALL_ENGINE | {"model": str(model)} | engine_args
        (directory / "job").write_bytes(cloudpickle.dumps((arguments, job)))
        started = start_engine_process(
            [sys.executable, "-m", __name__, name], directory, env, cache
        )
        with started as process, contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        if process.returncode:
            raise process.create_error(f"the engine exited with status {process.returncode}")
        assert_all_kernels_ran(process.read_log())
        result = pickle.loads((directory / "result").read_bytes())
        return EngineRun(result, read_report(directory / "report"), process.read_log())


def generate_batch(llm: Any, prompts: list[Any], new_tokens: int) -> list[Completion]:
    """Greedy completions of prompts that are submitted together."""
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0)
    prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    completions = []
    for request in llm.generate(prompts, params, use_tqdm=False):
        (output,) = request.outputs
        pairs = zip(output.token_ids, output.logprobs, strict=True)
        completions.append(Completion(list(output.token_ids), [p[t].logprob for t, p in pairs]))
    return completions


def generate(llm: Any, prompts: list[Any], new_tokens: int = NUM_OUTPUT_TOKENS) -> list[Completion]:
    """Greedy completions, one prompt at a time, so that each length is a step's token count."""
    return [generate_batch(llm, [prompt], new_tokens)[0] for prompt in prompts]


def format_flags(arguments: dict[str, Any]) -> list[str]:
    """Format engine arguments as vLLM's command-line flags."""
    options = (
        (name.replace("_", "-"), json.dumps(value) if isinstance(value, dict) else value)
        for name, value in arguments.items()
    )
    return [
        f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"
        for name, value in options
    ]


@dataclass
class Server:
    url: str
    directory: Path

    @property
    def report(self) -> Report:
        return read_report(self.directory / "report")

    @property
    def log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    def get_metrics(self) -> str:
        return requests.get(f"{self.url}/metrics", timeout=60).text

    def post(self, path: str, body: dict[str, Any], headers: dict[str, str] | None = None) -> Any:
        reply = requests.post(self.url + path, json=body, headers=headers, timeout=START_TIMEOUT)
        assert reply.ok, reply.text
        return reply.json()

    def call_workers(self, method: str) -> list[Any]:
        """Needs VLLM_SERVER_DEV_MODE=1."""
        return self.post("/collective_rpc", {"method": method})["results"]

    def complete(self, prompt: list[int], dp_rank: int | None = None) -> Completion:
        body = {
            "prompt": prompt,
            "temperature": 0,
            "max_tokens": NUM_OUTPUT_TOKENS,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        headers = {} if dp_rank is None else {"X-data-parallel-rank": str(dp_rank)}
        (choice,) = self.post("/v1/completions", body, headers)["choices"]
        return Completion(choice["token_ids"], choice["logprobs"]["token_logprobs"])


@contextlib.contextmanager
def serve(
    model: Path | str,
    *options: str,
    env: dict[str, str] | None = None,
    cache: Path | None = None,
    engine_args: dict[str, Any] = SMALL_ENGINE,
) -> Iterator[Server]:
    """`vllm serve` on loopback."""
    flags = [*format_flags(engine_args), *options]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        env = _create_env(directory, env, cache)
        with start_server(
            str(model), flags, env, directory / "log", timeout=START_TIMEOUT, new_session=True
        ) as url:
            yield (server := Server(url, directory))
        assert_all_kernels_ran(server.log)


def _run_job(directory: Path) -> None:
    from vllm import LLM

    arguments, job = pickle.loads((directory / "job").read_bytes())
    (directory / "result").write_bytes(pickle.dumps(job(LLM(**arguments))))


if __name__ == "__main__":
    _run_job(Path(sys.argv[1]))
