"""Formats the data files under benchmarks/results/ as Markdown tables."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm_weft.benchmark.machine import Machine
from vllm_weft.benchmark.results import WEFT_VARIANT
from vllm_weft.benchmark.shapes import SHAPES

# The content of one JSON data file, and one of its `rows`.
Run = dict[str, Any]
Row = dict[str, Any]
ARCHITECTURES_FILE = "cpu-architectures.jsonl"
_SERVE_COLUMNS = {
    "output_throughput": "Tokens/s",
    "median_tpot_ms": "TPOT, ms",
    "median_ttft_ms": "TTFT, ms",
}


class Comparison(NamedTuple):
    """One model on one device against one baseline."""

    device: str
    model: str
    baseline: str
    # The end-to-end speedup of each workload.
    speedups: dict[str, float]


def load_runs(directory: Path) -> list[Run]:
    """The JSON files in `directory`, with the built-in shapes first and in their order."""
    runs = [json.loads(path.read_text()) for path in sorted(directory.glob("*.json"))]
    order = {name: index for index, name in enumerate(SHAPES)}
    return sorted(runs, key=lambda run: order.get(run["subject"], len(order)))


def load_comparisons(directory: Path) -> Iterator[Comparison]:
    for run in load_runs(directory / "model"):
        rows = _get_rows(run, "wall time").items()
        speedups = {case: row["speedup"] for case, row in rows if row.get("caveat") != "too noisy"}
        yield Comparison(run["machine"]["name"], run["subject"], "stock vLLM", speedups)
    (_, _, *workloads), *rows = _read_csv(directory / "cpu-serving.csv")
    throughputs = {(model, engine): list(map(float, cells)) for model, engine, *cells in rows}
    for (model, engine), expected in throughputs.items():
        if engine != WEFT_VARIANT:
            cells = zip(workloads, throughputs[model, WEFT_VARIANT], expected, strict=True)
            yield Comparison("CPU", model, engine, {name.lower(): a / b for name, a, b in cells})


def format_block(directory: Path, name: str) -> str:
    """`name` is `summary`, `model`, `start`, `serve`, or a data file."""
    if name == ARCHITECTURES_FILE:
        return _format_architectures((directory / name).read_text())
    if name.endswith(".csv"):
        return _format_table(*_read_csv(directory / name))
    if name.endswith(".json"):
        return _format_by_machine([json.loads((directory / name).read_text())], _format_ops)
    if name == "summary":
        return _format_summary(load_comparisons(directory))
    subdirectory, format_runs = {
        "model": ("model", _format_models),
        "start": ("start", _format_starts),
        "serve": ("serve", _format_servers),
    }[name]
    return _format_by_machine(load_runs(directory / subdirectory), format_runs)


def _read_csv(path: Path) -> list[list[str]]:
    return list(csv.reader(path.read_text().splitlines()))


def _get_rows(run: Run, section: str) -> dict[str, Row]:
    return {row["case"]: row for row in run["rows"] if row["section"] == section}


def _format_number(value: float | None) -> str:
    """Three significant digits, and every digit before the point."""
    if value is None:
        return ""
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _format_table(header: Sequence[str], *rows: Sequence[str]) -> str:
    """Numeric columns are right-aligned. A first cell that repeats the one above is blank."""
    if not rows:
        return ""
    columns = zip(*rows, strict=True)
    is_numeric = [all(re.fullmatch(r"[\d\W]*|.*\dx[\d\W]*", c) for c in cells) for cells in columns]
    body = [
        ["" if index and row[0] == rows[index - 1][0] else row[0], *row[1:]]
        for index, row in enumerate(rows)
    ]
    lines = [f"| {' | '.join(c.replace('|', '&#124;') for c in row)} |" for row in (header, *body)]
    lines.insert(1, f"|{'|'.join('--:' if numeric else '---' for numeric in is_numeric)}|")
    return "\n".join(lines)


def _format_by_machine(runs: Iterable[Run], format_runs: Callable[[list[Run]], str]) -> str:
    """Runs share a table only if their device and versions are equal."""
    groups = defaultdict(list)
    for run in runs:
        groups[str(Machine(**run["machine"]))].append(run)
    tables = {machine: format_runs(group) for machine, group in groups.items()}
    return "\n\n".join(f"*{machine}*\n\n{table}" for machine, table in tables.items() if table)


def _format_summary(comparisons: Iterable[Comparison]) -> str:
    rows = []
    for *labels, speedups in comparisons:
        cases = (select(speedups, key=speedups.__getitem__) for select in (max, min))
        rows.append([*labels, *(f"**{speedups[case]:.2f}x** {case}" for case in cases)])
    return _format_table(["Device", "Model", "Against", "Best workload", "Worst workload"], *rows)


def _format_architectures(text: str) -> str:
    model_types = defaultdict(list)
    for model_type, *result in map(json.loads, text.splitlines()):
        model_types[tuple(result)].append(model_type)
    rows = ([*result, ", ".join(names)] for result, names in sorted(model_types.items()))
    return _format_table(["Result", "With, or because of", "`model_type`"], *rows)


def _format_model_cell(row: Row | None) -> str:
    if row is None or row.get("caveat") == "too noisy":
        return row["caveat"] if row else ""
    speedup = f"{'≈' * (row.get('caveat') == 'within noise')}{row['speedup']:.2f}x"
    is_latency = row["section"] == "wall time"
    return f"{speedup} ({_format_number(row['median']['stock'])})" if is_latency else speedup


def _format_models(runs: list[Run]) -> str:
    tables = []
    for section, title in (("wall time", "End to end (stock's ms)"), ("GPU time", "GPU time")):
        columns = [_get_rows(run, section) for run in runs]
        cases = dict.fromkeys(case for column in columns for case in column)
        rows = ([case, *(_format_model_cell(c.get(case)) for c in columns)] for case in cases)
        tables.append(_format_table([title, *(run["subject"] for run in runs)], *rows))
    return "\n\n".join(filter(None, tables))


def _format_starts(runs: list[Run]) -> str:
    rows = [
        [run["subject"], *(" / ".join(map(_format_number, r["median"].values())) for r in starts)]
        for run in runs
        if (starts := _get_rows(run, "start").values())
    ]
    return _format_table(["Shape", "Cold start", "Warm start"], *rows)


def _format_servers(runs: list[Run]) -> str:
    rows, blocks = [], []
    for run in runs:
        variants = run["variants"].values()
        counts = (str(variant["KV cache"]["num_blocks"]) for variant in variants)
        blocks.append(f"{' / '.join(counts)} for {run['subject']}")
        for case, metrics in run["variants"][WEFT_VARIANT].items():
            if case != "KV cache":
                cells = (
                    " / ".join(_format_number(variant[case][metric]) for variant in variants)
                    for metric in _SERVE_COLUMNS
                )
                rows.append([run["subject"], case, str(metrics["completed"]), *cells])
    table = _format_table(["Shape", "Workload", "Requests", *_SERVE_COLUMNS.values()], *rows)
    return f"{table}\n\nKV cache blocks: {'; '.join(blocks)}."


def _format_ops(runs: list[Run]) -> str:
    """Each cell is the speedup over the fastest other variant, and the plugin's microseconds."""
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for row in (row for run in runs for row in run["rows"]):
        time = _format_number(row["median"][WEFT_VARIANT])
        fastest = min(value for name, value in row["median"].items() if name != WEFT_VARIANT)
        speedup = fastest / row["median"][WEFT_VARIANT]
        cells[row["section"]][row["case"]] = f"{speedup:.2f}x ({time})"
    rows_by_cases = defaultdict(list)
    for section, row_cells in cells.items():
        rows_by_cases[tuple(row_cells)].append([section, *row_cells.values()])
    tables = (_format_table(["Op", *cases], *rows) for cases, rows in rows_by_cases.items())
    return "\n\n".join(tables)
