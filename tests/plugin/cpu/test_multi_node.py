"""`vllm serve` across emulated hosts, with vLLM's multi-node flags."""

import contextlib
import functools
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests
import torch

from benchmarks.cluster import ClusterUnavailableError, create_cluster
from tests.support.engine import SMALL_ENGINE, format_flags, serve, start_engine_process
from tests.support.models import (
    assert_matches_transformers,
    compute_logprob_errors,
    random_prompts,
    save_tiny_model,
)
from vllm_weft.benchmark.process import EngineError

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(1, 5, 41)
EAGER = "--enforce-eager"
PASSES_FROM_4_TOKENS = {"VLLM_WEFT_SP_MIN_TOKENS": "4", "VLLM_WEFT_OVERLAP_MIN_TOKENS": "4"}
EXPERT_PARALLEL = "-dp=2", "-tp=2", "--enable-expert-parallel"
OVERLAP_PROMPTS = random_prompts(5, 131, 200)
RECORDER = "--worker-extension-cls=tests.support.timed_exchanges.TimedExchanges"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model("qwen3_moe", tmp_path_factory.mktemp("model"))


@pytest.fixture
def start_cluster():
    with contextlib.ExitStack() as stack:

        def start(num_hosts):
            try:
                return stack.enter_context(create_cluster(num_hosts))
            except ClusterUnavailableError as error:
                pytest.skip(str(error))

        yield start


@contextlib.contextmanager
def serve_on_cluster(cluster, model, directory, *flags, host_flags=None, host_envs=None):
    """Yield the first host's server and the other hosts' processes, inside the first's network."""
    node_ranks = range(len(cluster.hosts))
    host_flags = host_flags or list(map(cluster.get_node_flags, node_ranks))
    envs = [cluster.hosts[n].env | (host_envs[n] if host_envs else {}) for n in node_ranks]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += [*format_flags(SMALL_ENGINE), *flags]
    with contextlib.ExitStack() as stack:
        followers = []
        for n in node_ranks[1:]:
            (host_directory := directory / f"host{n}").mkdir()
            host_command = cluster.hosts[n].wrap_command(command + host_flags[n])
            process = start_engine_process(host_command, host_directory, envs[n], None)
            followers.append(stack.enter_context(process))
        stack.enter_context(cluster.hosts[0].enter_network())
        yield stack.enter_context(serve(model, *flags, *host_flags[0], env=envs[0])), followers


def read_logs(server, followers):
    return [
        (server.directory / "log").read_text(),
        *(follower.read_log() for follower in followers),
    ]


def find_worker(process):
    descendants = psutil.Process(process.pid).children(recursive=True)
    (worker,) = (descendant for descendant in descendants if "Worker" in descendant.name())
    return worker


def assert_request_fails(server, timeout):
    start, body = time.monotonic(), {"prompt": PROMPTS[1], "max_tokens": 4}
    reply = requests.post(f"{server.url}/v1/completions", json=body, timeout=timeout)
    assert reply.status_code == 500, reply.text
    return time.monotonic() - start


@pytest.mark.matrix
def test_tensor_parallel_serves_until_a_host_dies(start_cluster, model, tmp_path):
    with serve_on_cluster(start_cluster(2), model, tmp_path, "-tp=2", EAGER) as (server, followers):
        assert_matches_transformers(model, PROMPTS, list(map(server.complete, PROMPTS)))
        for log in read_logs(server, followers):
            assert "group tp:0 use torch.distributed" in log
            assert "Local rank 0 of 1 " in log

        find_worker(followers[0]).kill()

        assert_request_fails(server, timeout=120)
        assert "a rank died, stalled or is unreachable" in read_logs(server, followers)[0]


@pytest.mark.matrix
def test_unreachable_host_fails_the_request_after_the_timeout(start_cluster, model, tmp_path):
    cluster, flags = start_cluster(2), ["-tp=2", EAGER, "--distributed-timeout-seconds=30"]
    with serve_on_cluster(cluster, model, tmp_path, *flags) as (server, followers):
        server.complete(PROMPTS[0])

        cluster.hosts[1].run_command("ip link set eth0 down")

        assert assert_request_fails(server, timeout=150) >= 30
        assert "a rank died, stalled or is unreachable" in read_logs(server, followers)[0]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("flags", "env", "transport"),
    [
        (["-tp=2"], PASSES_FROM_4_TOKENS, "torch.distributed"),
        (["-tp=2", "-pp=2", EAGER], {}, "shared memory"),
    ],
    ids=["sequence parallel and overlap", "pipeline parallel"],
)
def test_model_parallel(start_cluster, model, tmp_path, flags, env, transport):
    cluster = start_cluster(2)
    with serve_on_cluster(cluster, model, tmp_path, *flags, host_envs=[env] * 2) as started:
        server, followers = started
        assert_matches_transformers(model, PROMPTS, list(map(server.complete, PROMPTS)))
        for log in read_logs(server, followers):
            assert f"group tp:0 use {transport}" in log
            assert ("Local rank 0 of 1 " if env else "Local rank 1 of 2 ") in log
        for pass_name in ("sequence_parallel", "collective_overlap") if env else ():
            assert server.report.get_record(pass_name, 5)["rewrites"]


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["data-parallel flags", "4 nodes"])
def test_expert_parallel(start_cluster, model, tmp_path, layout):
    cluster, host_flags = start_cluster(4 if layout == "4 nodes" else 2), None
    if layout == "data-parallel flags":
        common = ["--data-parallel-size-local=1", "--data-parallel-address=10.0.0.1"]
        host_flags = [common, [*common, "--data-parallel-start-rank=1", "--headless"]]
    flags = *EXPERT_PARALLEL, EAGER
    with serve_on_cluster(cluster, model, tmp_path, *flags, host_flags=host_flags) as started:
        server, followers = started
        with ThreadPoolExecutor() as pool:
            completions = list(pool.map(server.complete, PROMPTS * 2, [0, 0, 1, 1, 1, 0]))
        logs = read_logs(server, followers)
    assert_matches_transformers(model, PROMPTS * 2, completions)
    for log in logs:
        assert "group ep:0 use torch.distributed" in log
        assert ("group tp:0 use shared memory" in log) == (layout != "4 nodes")
        assert ("Local rank 0 of 1 " if layout == "4 nodes" else "Local rank 1 of 2 ") in log


def complete_on_uneven_ranks(server):
    """One rank is idle; then both work, on either side of the overlap's threshold."""
    prompts = [*OVERLAP_PROMPTS, *OVERLAP_PROMPTS]
    completions = [server.complete(prompt, dp_rank=0) for prompt in OVERLAP_PROMPTS]
    with ThreadPoolExecutor() as pool:
        completions += pool.map(server.complete, OVERLAP_PROMPTS, [0, 1, 0])
    return prompts, completions


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen2_moe", ["-dp=2", "--enable-expert-parallel", EAGER]),
        pytest.param("granitemoe", ["-dp=2"], marks=pytest.mark.matrix),
        pytest.param("qwen3_moe", EXPERT_PARALLEL, marks=pytest.mark.matrix),
    ],
    ids=["shared expert", "sharded experts", "sequence parallel"],
)
def test_calibrated_expert_overlap_serves_until_a_host_dies(start_cluster, tmp_path, family, flags):
    model, cluster = (
        save_tiny_model(family, tmp_path / "model"),
        start_cluster(2 + 2 * ("-tp=2" in flags)),
    )
    envs = [{"VLLM_WEFT_PLAN": "auto", "VLLM_SERVER_DEV_MODE": "1"}] * len(cluster.hosts)
    with serve_on_cluster(cluster, model, tmp_path, *flags, RECORDER, host_envs=envs) as started:
        server, followers = started
        server.call_workers("pop_exchanges")
        assert_matches_transformers(model, *complete_on_uneven_ranks(server))
        exchanges = server.call_workers("pop_exchanges")[0]
        record = server.report.get_record("expert_overlap", 128)

        assert record["range"] == [128, 256] and record["rewrites"], record
        assert max(exchange["num_in_flight"] for exchange in exchanges) == 1
        # The row counts of a dispatch by owner are int64.
        is_by_owner = "torch.int64" in {exchange["dtype"] for exchange in exchanges}
        assert is_by_owner == ("--enable-expert-parallel" in flags)
        if "-tp=2" in flags:
            assert server.report.get_record("collective_overlap", 128)["rewrites"]

        find_worker(followers[-1]).kill()

        assert_request_fails(server, timeout=120)


@pytest.mark.matrix
@pytest.mark.parametrize("flags", [["-tp=2"], [*EXPERT_PARALLEL, EAGER]], ids=["tp", "experts"])
def test_int8_collectives_stay_near_transformers(start_cluster, model, tmp_path, flags):
    cluster = start_cluster(4 if EAGER in flags else 2)
    env = PASSES_FROM_4_TOKENS | {"VLLM_WEFT_INT8_MIN_TOKENS": "1", "VLLM_SERVER_DEV_MODE": "1"}
    envs = [env] * len(cluster.hosts)
    with serve_on_cluster(cluster, model, tmp_path, *flags, RECORDER, host_envs=envs) as started:
        server, _ = started
        completions = list(map(server.complete, OVERLAP_PROMPTS))
        dtypes = {exchange["dtype"] for exchange in server.call_workers("pop_exchanges")[0]}
        assert server.report.get_record("int8_collectives", 1)["rewrites"]

    assert dtypes - {"torch.int64"} == {"torch.int8"}
    errors = torch.cat(
        [*map(functools.partial(compute_logprob_errors, model), OVERLAP_PROMPTS, completions)]
    )
    assert 1e-4 < errors.median() < 0.03


@pytest.mark.matrix
def test_replicas_of_a_dense_model_divide_their_host(tmp_path):
    with serve(save_tiny_model("qwen3", tmp_path), "-dp=2", EAGER) as server:
        (log,) = read_logs(server, [])
    assert "Local rank 0 of 2 " in log and "Local rank 1 of 2 " in log


@pytest.mark.matrix
def test_hosts_with_different_settings_do_not_start(start_cluster, model, tmp_path):
    cluster, envs = start_cluster(2), [{}, {"VLLM_WEFT_SP_MIN_TOKENS": "4"}]
    message = "disagree on VLLM_WEFT_SP_MIN_TOKENS: rank 0 has None and rank 1 has 4"
    with (
        pytest.raises(EngineError, match=message),
        serve_on_cluster(cluster, model, tmp_path, "-tp=2", host_envs=envs),
    ):
        pass


def test_cluster_kills_its_processes_when_it_closes(start_cluster):
    start_cluster(1)  # Skips if there are no namespaces.
    with create_cluster(1) as cluster:
        command = cluster.hosts[0].wrap_command(["sh", "-c", "echo; exec sleep 600"])
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        process.stdout.readline()
    with process:
        assert process.wait(60) == -signal.SIGKILL
