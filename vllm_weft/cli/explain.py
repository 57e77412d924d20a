"""`vllm-weft explain`: runs a model once, and shows what the plugin does to it."""

import functools
import json
import re
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.panel import Panel
from rich.text import Text

from vllm_weft import settings
from vllm_weft.benchmark import accuracy
from vllm_weft.benchmark.engine import Engine, EngineSpec
from vllm_weft.benchmark.machine import PluginOffError
from vllm_weft.benchmark.results import ProgressCallback
from vllm_weft.benchmark.shapes import resolve_model
from vllm_weft.cli import common
from vllm_weft.cli.report_summary import render_check, render_summary
from vllm_weft.cli.report_table import render_report
from vllm_weft.report.summary import summarize_records

StageCallback = Callable[[str], None]


def explain(
    context: typer.Context,
    model: common.Model,
    prompt: Annotated[str, typer.Option(help="The prompt.")] = "What is the capital of France?",
    max_tokens: Annotated[int, typer.Option(min=1, help="The maximum output length.")] = 32,
    details: Annotated[
        bool, typer.Option("--details", help="Show every pass in every token range.")
    ] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Show what changed in each graph.")] = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Compare logprobs in each token range with stock vLLM's, or on a CPU with "
            "transformers'. Exits with 1 on a mismatch.",
        ),
    ] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            help=f"The mean logprob difference that --check allows: {accuracy.FP32_TOLERANCE} in "
            f"fp32 by default, and otherwise {accuracy.HALF_TOLERANCE}.",
        ),
    ] = None,
    layers: common.Layers = None,
    as_json: common.AsJson = False,
    verbose: common.Verbose = False,
) -> None:
    """Run MODEL on one prompt, and print its answer, what is accelerated and what falls back.

    Any other option is one of vLLM's engine flags, such as `-tp 2` or `--load-format dummy`.
    """
    if not prompt:
        raise typer.BadParameter("the prompt must not be empty", param_hint="--prompt")
    requested_spec = common.create_engine_spec(context, model, verbose)
    with common.command_context(verbose=verbose) as progress:
        spec = resolve_model(requested_spec, layers)
        if check and re.search(r"--load[-_]format[= ]dummy", " ".join(spec.flags), re.IGNORECASE):
            cause = "with dummy weights all logprobs are nearly equal; name a trained model"
            raise typer.BadParameter(cause, param_hint="--check")
        spec = replace(spec, env={settings.GRAPH_DIFF.name: "1"} if diff else {})
        show_stage = _create_stage_callback(progress, is_quiet=as_json)
        result = _run_model(spec, prompt, max_tokens, check, tolerance, show_stage)
    if as_json:
        print(json.dumps({"model": model, "prompt": prompt, **result}))
    else:
        _print_result(Console(), prompt, result, details or diff)
    raise typer.Exit(check and not result["check"]["ok"])


def _create_stage_callback(progress: ProgressCallback, *, is_quiet: bool) -> StageCallback:
    """Each stage gets a line on standard error, and is also the progress bar's description."""
    start_time = time.monotonic()

    def show_stage(stage: str) -> None:
        progress(stage, 0, 0)
        if not is_quiet:
            print(f"{time.monotonic() - start_time:4.0f} s  {stage}", file=sys.stderr)

    return show_stage


def _run_model(
    spec: EngineSpec,
    prompt: str,
    max_tokens: int,
    check: bool,
    tolerance: float | None,
    show_stage: StageCallback,
) -> dict[str, Any]:
    with Engine(spec, on_stage=show_stage) as engine:
        status = engine.call("describe_model")
        if check and not status["plugin"]:
            raise PluginOffError(
                "The plugin is off, so there is nothing to check. Run `vllm-weft doctor`."
            )
        show_stage("Generating")
        answer = engine.call("generate_answer", prompt, max_tokens)
        result = {**answer, "plugin": status["plugin"], "report": engine.report}
        if not check:
            return result
        show_stage("Running a prompt in each token range")
        cases = accuracy.run_cases(engine, answer, status["max_model_len"])
        step_counts = engine.call("drain_step_counts")
    if status["plugin"]["platform"] == "cpu":
        baseline = "transformers in fp32"
        score = functools.partial(accuracy.score_with_transformers, status["load_options"])
    else:
        baseline, score = "stock vLLM", functools.partial(accuracy.score_with_stock_vllm, spec)
    show_stage(f"Scoring the same tokens with {baseline}")
    if tolerance is None:
        tolerance = accuracy.FP32_TOLERANCE if status["is_fp32"] else accuracy.HALF_TOLERANCE
    comparison = accuracy.compare_cases(cases, score, tolerance)
    unreached = accuracy.find_unreached_ranges(summarize_records(result["report"]), step_counts)
    comparison["ok"] &= not unreached
    return result | {"check": {"baseline": baseline, **comparison, "unreached": unreached}}


def _print_result(console: Console, prompt: str, result: dict[str, Any], details: bool) -> None:
    answer = result["answer"].strip() or f"tokens {result['tokens']}"
    sections = [
        *render_summary(result["plugin"], result["report"]),
        *(render_report(result["report"]) if details else ()),
        Panel(Text.assemble((prompt, "dim"), "\n", answer), title="Answer", expand=False),
        *(render_check(result["check"]) if "check" in result else ()),
    ]
    for section in sections:
        console.print(section)
    if result["report"] and not details:
        console.print("--details shows every pass in every token range.", style="dim")
