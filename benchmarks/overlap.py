"""Times the features that hide or reduce communication, on CPU hosts with a rate-limited link.

    sudo python -m benchmarks.overlap [--sections overlap] [--rates 1000,300] [--output NAME]

It needs root and iproute2. docs/multi-node.md has the method.
"""

import argparse
import contextlib
import csv
import itertools
import json
import math
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from rich.console import Console
from rich.text import Text
from transformers import AutoTokenizer

from benchmarks.cluster import Cluster, ClusterUnavailableError, create_cluster
from vllm_weft import settings
from vllm_weft.benchmark.engine import Engine, EngineSpec
from vllm_weft.benchmark.machine import Machine
from vllm_weft.benchmark.process import LOOPBACK_ENV, EngineError, EngineProcess
from vllm_weft.benchmark.results import WEFT_VARIANT, BenchmarkResult
from vllm_weft.benchmark.shapes import resolve_model
from vllm_weft.benchmark.workloads import (
    Workload,
    configure_for_workloads,
    wait_until_ready,
)
from vllm_weft.cli.common import create_table
from vllm_weft.selection.calibration.measurement import Measurement

BASELINE_VARIANT = "off"
PREFILL = Workload(1, 1024, 1)
MASTER_PORTS = itertools.count(29600, 100)
# An engine busy-waits for a second after its work, which would slow the next engine.
IDLE_INTERVAL_S, IDLE_BYTES = 1.1, 4096


FEATURES = "collective_overlap", "expert_overlap", "sequence_parallel", "int8_collectives"
DECODE = Workload(1, 1, 8)
PERPLEXITY_TEXTS = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
NUM_PERPLEXITY_PROMPTS = 4


@dataclass(frozen=True)
class Section:
    # The feature whose threshold the table shows.
    feature: str
    num_hosts: int
    flags: Sequence[str]
    # At the last default rate, the baseline spends this fraction of a step on the link.
    link_fraction: float
    # None is unlimited.
    fixed_rates: Sequence[int | None] = (None, 1000)
    # Timed at the last rate only.
    short_workloads: Sequence[Workload] = (DECODE,)
    num_layers: int | None = None
    is_int8: bool = False


SECTIONS = {
    "overlap": Section("collective_overlap", 2, ["-tp=2"], 0.4),
    "int8": Section("collective_overlap", 2, ["-tp=2"], 0.65, (), is_int8=True),
    "data-parallel": Section("expert_overlap", 2, ["-dp=2", "--enable-expert-parallel"], 0.4),
    "expert-parallel": Section(
        "expert_overlap", 4, ["-tp=2", "-dp=2", "--enable-expert-parallel"], 0.4, num_layers=4
    ),
}


def read_mean_bytes_sent(cluster: Cluster) -> float:
    return statistics.mean(host.read_bytes_sent() for host in cluster.hosts)


def wait_until_idle(cluster: Cluster) -> float:
    """Return the byte count. Data-parallel ranks run dummy steps after their last request."""
    previous, current = -math.inf, read_mean_bytes_sent(cluster)
    while current - previous > IDLE_BYTES:
        time.sleep(IDLE_INTERVAL_S)
        previous, current = current, read_mean_bytes_sent(cluster)
    return current


@contextlib.contextmanager
def start_engine(cluster: Cluster, spec: EngineSpec) -> Iterator[Engine]:
    """Start and warm up the engine on the first host, with `--headless` servers on the others."""
    first_host, *other_hosts = cluster.hosts
    port = next(MASTER_PORTS)
    ports = [f"--master-port={port}", f"--data-parallel-rpc-port={port + 50}"]
    spec = replace(spec, flags=spec.flags + ports)
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for node_rank, host in enumerate(other_hosts, 1):
            command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", spec.model]
            command = host.wrap_command(command + spec.flags + cluster.get_node_flags(node_rank))
            env = LOOPBACK_ENV | os.environ | spec.env | host.env
            log_path = directory / f"{node_rank}.log"
            stack.enter_context(EngineProcess(command, env, log_path, verbose=spec.verbose))
        flags = spec.flags + cluster.get_node_flags(0)
        with first_host.enter_network():
            engine = Engine(replace(spec, flags=flags, env=spec.env | first_host.env))
        wait_until_ready(stack.enter_context(engine))
        engine.call("measure_latency_ms", PREFILL, -1)
        yield engine


def create_specs(section: Section, options: argparse.Namespace) -> dict[str, EngineSpec]:
    """Engines without `FEATURES`, and with default settings."""
    # A host that fails to start stops the others after this timeout.
    flags = [*section.flags, "--kv-cache-memory-bytes=256M", "--distributed-timeout-seconds=900"]
    spec = EngineSpec(options.model, flags, verbose=options.verbose)
    spec = resolve_model(spec, options.layers or section.num_layers)
    if not Path(spec.model).exists():  # The hosts have no route to the model hub.
        directory = snapshot_download(spec.model, allow_patterns=["*.json", "*.safetensors"])
        spec = replace(spec, model=directory)
    spec = configure_for_workloads(spec, [PREFILL, *section.short_workloads], shares_device=False)
    envs = {
        BASELINE_VARIANT: {settings.PASSES.name: ",".join(f"-{name}" for name in FEATURES)},
        # The link's rate is not in the key of the calibration cache.
        WEFT_VARIANT: {settings.PLAN.name: settings.REMEASURE},
    }
    if section.is_int8:
        envs[WEFT_VARIANT][settings.INT8_MIN_TOKENS.name] = "16"
    return {variant: replace(spec, env=env) for variant, env in envs.items()}


def measure_latency(
    cluster: Cluster, engine: Engine, workload: Workload, rate: int | None, seed: int
) -> tuple[float, float]:
    """The latency in ms with the link at `rate`, and the mean bytes that a host sent."""
    cluster.set_link_rate(None)
    bytes_before = wait_until_idle(cluster)
    cluster.set_link_rate(rate)
    latency_ms = engine.call("measure_latency_ms", workload, seed)
    return latency_ms, read_mean_bytes_sent(cluster) - bytes_before


def derive_rate(cluster: Cluster, baseline: Engine, fraction: float) -> int:
    """The rate in Mbit/s at which the link takes `fraction` of the baseline's step."""
    samples = [measure_latency(cluster, baseline, PREFILL, None, seed) for seed in (-2, -3, -4)]
    latency_ms, num_bytes = statistics.median_low(samples)
    return int(float(f"{num_bytes * 8e-3 / latency_ms * (1 - fraction) / fraction:.2g}"))


def measure_perplexity(cluster: Cluster, engine: Engine, model: str) -> float:
    """On the first tokens of the project's docs, in prompts as long as the prefill's."""
    cluster.set_link_rate(None)
    text, length = "".join(path.read_text() for path in PERPLEXITY_TEXTS), PREFILL.input_len
    tokens = AutoTokenizer.from_pretrained(model).encode(text)
    prompts = (tokens[index * length :][:length] for index in range(NUM_PERPLEXITY_PROMPTS))
    logprobs = [value for prompt in prompts for value in engine.call("score_tokens", prompt)[0]]
    return math.exp(-statistics.mean(logprobs))


def measure_workload(
    cluster: Cluster,
    engines: Mapping[str, Engine],
    workload: Workload,
    rate: int | None,
    num_rounds: int,
) -> dict[str, Any]:
    """Each round runs both engines on one prompt."""
    result: dict[str, Any] = {
        "workload": str(workload),
        "mbit_per_s": rate,
        "ms": {variant: [] for variant in engines},
        "bytes_sent_per_host": {variant: [] for variant in engines},
    }
    for round_index in range(num_rounds):
        for variant in sorted(engines, reverse=bool(round_index % 2)):
            ms, num_bytes = measure_latency(cluster, engines[variant], workload, rate, round_index)
            result["ms"][variant].append(round(ms, 1))
            result["bytes_sent_per_host"][variant].append(round(num_bytes))
            case = f"{workload}, {f'{rate} Mbit/s' if rate else 'unlimited'}, {variant}"
            print(f"Round {round_index + 1}, {case}: {ms:.0f} ms", file=sys.stderr)
    return result


def describe_plan(engine: Engine, feature: str) -> dict[str, Any]:
    """The token ranges in which `feature` ran on the first rank, and what calibration measured."""
    records = [record for record in engine.report if record["rank"] == 0]
    enabled = [record for record in records if record["rewrites"] and record["pass"] in FEATURES]
    return {
        "token_ranges": [record["range"] for record in enabled if record["pass"] == feature],
        "enabled": sorted({record["pass"] for record in enabled}),
        "calibration": {r["pass"]: r["speedups"] for r in records if r.get("speedups")},
    }


def run_section(name: str, machine: Machine, options: argparse.Namespace) -> dict[str, Any]:
    section = SECTIONS[name]
    specs = create_specs(section, options)
    record: dict[str, Any] = {
        "model": options.model,
        "machine": asdict(machine),
        "feature": section.feature,
        "flags": section.flags,
        "num_hosts": section.num_hosts,
        "num_layers": options.layers or section.num_layers,
        "results": [],
    }
    print(f"Starting the baseline on {section.num_hosts} hosts", file=sys.stderr)
    with (
        create_cluster(section.num_hosts) as cluster,
        start_engine(cluster, specs[BASELINE_VARIANT]) as baseline,
    ):
        rates = options.rates or [
            *section.fixed_rates,
            derive_rate(cluster, baseline, section.link_fraction),
        ]
        for rate in rates:
            # A new engine for each rate, since it calibrates on the link that it finds.
            print(f"Starting the plugin's engine at {rate or 'unlimited'} Mbit/s", file=sys.stderr)
            cluster.set_link_rate(rate)
            with start_engine(cluster, specs[WEFT_VARIANT]) as engine:
                engines = {BASELINE_VARIANT: baseline, WEFT_VARIANT: engine}
                has_short = rate == rates[-1] and not options.prefill_only
                for workload in (PREFILL, *(section.short_workloads if has_short else ())):
                    # A short workload's times vary more.
                    num_rounds = options.rounds * (1 if workload == PREFILL else 2)
                    result = measure_workload(cluster, engines, workload, rate, num_rounds)
                    record["results"].append(result | describe_plan(engine, section.feature))
                if section.is_int8:
                    record["perplexity"] = {
                        variant: measure_perplexity(cluster, scorer, specs[variant].model)
                        for variant, scorer in engines.items()
                    }
            if options.output:
                save_section(record, f"{options.output}-{name}")
    return record


def format_row(result: Mapping[str, Any]) -> dict[str, str]:
    times, rate = BenchmarkResult("", "", "ms", result["ms"]), result["mbit_per_s"]
    off_mb, on_mb = (statistics.median(n) / 1e6 for n in result["bytes_sent_per_host"].values())
    low, median, high = Measurement(0, *result["ms"].values()).speedup_quartiles
    off_ms, on_ms = (f"{times.get_median(v):.0f} ±{times.get_spread(v):.0%}" for v in times.samples)
    link_fraction = rate and off_mb * 8e3 / rate / times.get_median(BASELINE_VARIANT)
    return {
        "Workload": result["workload"],
        "Link, Mbit/s": str(rate or "unlimited"),
        "Link time": f"{link_fraction:.0%}" if rate else "",
        "On from": f"{result['token_ranges'][0][0]} tokens" if result["token_ranges"] else "never",
        "Off, ms": off_ms,
        "On, ms": on_ms,
        "Speedup": f"{median:.2f}",
        "Quartiles": f"{low:.2f} to {high:.2f}",
        "Off, MB": f"{off_mb:.1f}",
        "On, MB": f"{on_mb:.1f}",
    }


def print_section(record: Mapping[str, Any]) -> None:
    rows = list(map(format_row, record["results"]))
    title = f"{record['feature']} at {' '.join(record['flags'])}"
    table = create_table(title, *rows[0], numeric_columns=list(rows[0])[1:])
    for row in rows:
        table.add_row(*map(Text, row.values()))
    Console(width=140).print(table)
    for variant, perplexity in record.get("perplexity", {}).items():
        print(f"Perplexity, {variant}: {perplexity:.2f}")


def save_section(record: Mapping[str, Any], stem: str) -> None:
    """Write the samples to `stem`.json, and the table to `stem`.csv."""
    Path(f"{stem}.json").write_text(json.dumps(record, indent=1) + "\n")
    rows = list(map(format_row, record["results"]))
    with Path(f"{stem}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def parse_rates(text: str) -> list[int | None]:
    items = text.replace(",", " ").split()
    if not items or not all(item.isdecimal() for item in items):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of integers, as in 0,1000,300")
    return list(dict.fromkeys(int(item) or None for item in items))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layers", type=int, help="truncate the model; its weights become random")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--rates", type=parse_rates, help="in Mbit/s; 0 is unlimited")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prefill-only", action="store_true", help="skip the short workloads")
    parser.add_argument("--output", metavar="NAME", help="write NAME-SECTION.json and .csv")
    parser.add_argument("--verbose", action="store_true", help="show vLLM's logs")
    options = parser.parse_args()
    if options.rounds < 3:
        parser.error(f"--rounds must be at least 3, got {options.rounds}")
    if options.output and not Path(options.output).parent.is_dir():
        parser.error(f"--output: the directory {Path(options.output).parent} does not exist")
    return options


def main() -> None:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the engines shut down.
    machine = Machine.detect()
    if machine.device != "cpu":
        sys.exit("This benchmark is for CPU ranks. On GPUs, use `vllm-weft tune`.")
    print(f"{options.model} on {machine}")
    for name in options.sections:
        try:
            print_section(run_section(name, machine, options))
        except (ClusterUnavailableError, EngineError) as error:
            sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    main()
