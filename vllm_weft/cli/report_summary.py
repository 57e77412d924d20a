"""Renders `explain`'s conclusions: what is accelerated, what falls back, and the check."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from vllm_weft.benchmark.accuracy import MAX_DIFFERENCE_FACTOR
from vllm_weft.cli import common
from vllm_weft.cli.report_table import format_effects
from vllm_weft.report.records import ReportRecord
from vllm_weft.report.summary import Feature, group_by_reason, summarize_records


def render_summary(
    plugin: dict[str, str] | None, report: list[ReportRecord]
) -> Iterator[RenderableType]:
    if not plugin:
        yield Text("The plugin was off, so there is no report. `vllm-weft doctor` says why.")
        return
    yield Text(f"vllm-weft {plugin['version']} on {plugin['platform']}", "bold")
    yield Text(f"Kernels: {plugin['kernels']}\n")
    features = summarize_records(report)
    active = [
        (feature.label, feature.format_ranges(), _format_gains(feature))
        for feature in features
        if feature.ranges
    ]
    yield from _render_rows("Accelerated", active, "green")
    if not active:
        yield Text("No pass or layer kernel is active.\n")
    fallbacks = [
        (feature.label, f"{count} x {reason}")
        for feature in features
        for reason, count in feature.fallbacks.items()
    ]
    yield from _render_rows("Falls back to vLLM", fallbacks, "yellow")
    unused = group_by_reason(feature for feature in features if not feature.is_unknown)
    yield from _render_rows(
        "Not used", [(", ".join(labels), reason) for reason, labels in unused.items()], "dim"
    )
    if labels := [feature.label for feature in features if feature.is_unknown]:
        yield Text(f"The compile cache has lost its record of: {', '.join(labels)}.\n")


def _format_gains(feature: Feature) -> str:
    # Peak memory depends on the range, so only --details shows it.
    record = {name: value for name, value in feature.record.items() if "peak" not in name}
    return "\n".join(format_effects(record)) or f"rewrites: {record['rewrites']}"


def _render_rows(title: str, rows: Sequence[Iterable[str]], style: str) -> Iterator[RenderableType]:
    if rows:
        table = common.create_table(title)
        table.show_header, table.box = False, None
        for row in rows:
            table.add_row(*map(Text, row), style=style)
        yield from (table, "")


def render_check(check: dict[str, Any]) -> Iterator[RenderableType]:
    columns = "Logprobs", "Mean difference", "Largest"
    title = f"Check against {check['baseline']}"
    table = common.create_table(title, "Case", *columns, "", numeric_columns=columns)
    for case in check["cases"]:
        table.add_row(
            case["case"],
            str(case["logprobs_compared"]),
            f"{case['mean_difference']:.2g}",
            f"{case['largest_difference']:.2g}",
            Text("ok", "green") if case["ok"] else Text("MISMATCH", "red"),
        )
    yield table
    for description in check["unreached"]:
        yield Text(f"No step reached {description}. Raise --max-model-len.", "red")
    tolerance = check["tolerance"]
    yield Text(
        f"The check {'passed' if check['ok'] else 'failed'}. The limits are {tolerance:g} for the "
        f"mean and {MAX_DIFFERENCE_FACTOR * tolerance:g} for the largest difference.",
        "green" if check["ok"] else "red",
    )
    if not all(case["ok"] for case in check["cases"]):
        yield Text("To find the cause, run it again with VLLM_WEFT_PASSES=none, then with -NAME.")
