"""`vllm-weft bench`: ops or a model, with and without the plugin, in one run."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from vllm_weft.benchmark.machine import Machine
from vllm_weft.benchmark.models import ModelBenchmark, get_default_workloads
from vllm_weft.benchmark.results import BenchmarkResult
from vllm_weft.benchmark.shapes import resolve_model
from vllm_weft.benchmark.workloads import Workload
from vllm_weft.cli import common, timing_table

_CHART_FORMATS = ".svg", ".png", ".pdf"


def _validate_chart_path(path: Path | None) -> Path | None:
    """Validate `path` up front, so that an invalid one does not discard a finished run."""
    path = path and path.expanduser()
    if path and path.suffix.lower() not in _CHART_FORMATS:
        raise typer.BadParameter(f"{path.name!r} must end in one of {', '.join(_CHART_FORMATS)}")
    if path and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise typer.BadParameter(f"{path.parent} is not a writable directory")
    return path


Chart = Annotated[
    Path | None,
    typer.Option(
        dir_okay=False, callback=_validate_chart_path, help="Save a speedup chart to this file."
    ),
]


def bench_ops(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[OP]...", help="By default, every op.")
    ] = None,
    tokens: Annotated[str, typer.Option(help="The token counts.")] = "1,16,256,2048,16384",
    rounds: common.Rounds = 7,
    chart: Chart = None,
    as_json: common.AsJson = False,
) -> None:
    """Time ops against vLLM's kernels, Inductor and a memory bandwidth baseline."""
    token_counts = common.parse_token_counts(tokens)
    with common.command_context() as progress:
        machine = Machine.detect()
        from vllm_weft.benchmark import ops

        available = ops.get_available_ops()
        results = ops.measure_ops(
            common.parse_choices(names, available, "OP") or available,
            token_counts,
            rounds,
            progress,
        )
    _print_results("ops", machine, results, chart, as_json)


def bench_model(
    context: typer.Context,
    model: common.Model,
    load: Annotated[
        list[str] | None,
        typer.Option(
            help="REQUESTSxPROMPT+NEW, in tokens, as in 4x128+64. It is greedy unless `,sampled` "
            "follows. It may be repeated."
        ),
    ] = None,
    layers: common.Layers = None,
    together: Annotated[
        bool,
        typer.Option(
            "--together", help="Interleave two running engines: less variance, twice the memory."
        ),
    ] = False,
    starts: Annotated[bool, typer.Option("--starts", help="Time a cold and a warm start.")] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="On a GPU, list each variant's kernels.")
    ] = False,
    rounds: common.Rounds = 7,
    chart: Chart = None,
    as_json: common.AsJson = False,
    verbose: common.Verbose = False,
) -> None:
    """Time MODEL with and without the plugin, and list the passes that rewrote it.

    Any other option is one of vLLM's engine flags, such as `-tp 2`.
    """
    try:
        workloads = list(dict.fromkeys(map(Workload.parse, load or ())))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--load") from None
    requested_spec = common.create_engine_spec(context, model, verbose)
    with common.command_context(verbose=verbose) as progress:
        spec = resolve_model(requested_spec, layers)
        machine = Machine.detect()
        benchmark = ModelBenchmark(
            machine, workloads or get_default_workloads(machine), rounds, progress, together, starts
        )
        results = benchmark.run(spec)
    details = {"rewrites": benchmark.rewrites, "kv_blocks": benchmark.num_blocks}
    _print_results(
        model,
        machine,
        results,
        chart,
        as_json,
        **details,
        kernels=benchmark.kernels if profile else {},
    )


def _print_results(
    subject: str,
    machine: Machine,
    results: Sequence[BenchmarkResult],
    chart: Path | None,
    as_json: bool,
    **details: Any,
) -> None:
    if as_json:
        fields = {"machine": vars(machine), "rows": [result.to_json() for result in results]}
        print(json.dumps({"subject": subject, **fields, **details}))
    else:
        for section in timing_table.render_results(f"{subject} on {machine}", results, **details):
            Console().print(section)
    if chart:
        from vllm_weft.cli.chart import save_chart

        save_chart(f"{subject} on {machine.name}", results, chart)
