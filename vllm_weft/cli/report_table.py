"""Renders the report as one table per compile range, each followed by its graph diffs."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import RenderableType
from rich.filesize import decimal
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from vllm_weft.cli import common
from vllm_weft.report.records import Tokens, format_speedups

Record = dict[str, Any]
_SINGLE_METRICS: dict[str, tuple[str, Callable[[int], str]]] = {
    "sharded_ops": ("{} ops run on each rank's share of the tokens", str),
    "fused_steps": ("{} collective pairs fused with their norm", str),
    "bytes_saved_per_token": ("{} of memory traffic saved per token", decimal),
    "peak_bytes_measured": ("{} measured", decimal),
}


def render_report(report: list[Record]) -> Iterator[RenderableType]:
    """Ranks with identical records share a table."""
    by_rank: dict[tuple[int, int], list[Record]] = defaultdict(list)
    for record in sorted(report, key=lambda record: (record["dp_rank"], record["rank"])):
        shared = {k: v for k, v in record.items() if k not in ("rank", "dp_rank", "cached")}
        by_rank[record["dp_rank"], record["rank"]].append(shared)
    ranks_by_records = defaultdict(list)
    for (_, rank), records in by_rank.items():
        ranks_by_records[json.dumps(records)].append(str(rank))
    for text, ranks in ranks_by_records.items():
        for (model, (start, end)), group in itertools.groupby(
            sorted(json.loads(text), key=_get_section_key), _get_section_key
        ):
            title = f"{start} to {end} tokens, rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"
            records = list(group)
            yield _render_table(title if model == "backbone" else f"{model}: {title}", records)
            yield from itertools.chain.from_iterable(map(_render_diffs, records))
    if any(record["cached"] for record in report):
        yield Text("The compiled graphs, and their counts, came from the compile cache.")


def _get_section_key(record: Record) -> tuple[str, list[int]]:
    return record["model"], record["range"]


def _render_table(title: str, records: list[Record]) -> Table:
    table = common.create_table(
        title, "Pass", "Rewrites", "Details or skip reason", numeric_columns=["Rewrites"]
    )
    table.columns[0].no_wrap = True
    for record in sorted(records, key=lambda record: not record["rewrites"]):
        count = "?" if record["rewrites"] is None else str(record["rewrites"])
        cells = map(Text, (record["pass"], count, "\n".join(_format_details(record))))
        table.add_row(*cells, style="green" if record["rewrites"] else None)
    return table


def _render_diffs(record: Record) -> Iterator[RenderableType]:
    for diff, num_graphs in record.get("diffs", {}).items():
        yield Text(f"{record['pass']}, in {num_graphs} graph{'s' * (num_graphs > 1)}", "bold")
        yield Syntax(diff, "diff", theme="ansi_dark", word_wrap=True)


def format_effects(record: Record) -> Iterator[str]:
    """A record's gains, then its costs."""
    if record["rewrites"] and (shapes := record.get("speedups")):
        tokens = Tokens(*record["range"])
        ratios = [
            ratio
            for speedups in shapes.values()
            for count, ratio in speedups.items()
            if tokens.covers(Tokens(int(count), int(count)))
        ]
        if ratios:
            yield f"calibration measured {format_speedups(ratios)}"
    if saved := record.get("launches_saved"):  # Each fusion is one launch.
        yield f"launches: {record['rewrites'] + saved} -> {record['rewrites']}"
    for name, label in (("bytes_per_token", "sent per token"), ("peak_bytes", "peak memory")):
        if before := record.get(f"{name}_before"):
            yield f"{label}: {_format_change(before, record[f'{name}_after'])}"
    if overlapped := record.get("overlapped_bytes_per_token"):
        share = f"{decimal(overlapped)} of {decimal(record['sent_bytes_per_token'])}"
        yield f"overlapped with compute: {share} sent per token, in {record['chunks']} chunks"
    for name, (template, format_value) in _SINGLE_METRICS.items():
        if record.get(name):
            yield template.format(format_value(record[name]))
    # A fused step is two collectives in one call.
    num_calls = record.get("collectives_after", 0) - record.get("fused_steps", 0)
    if (num_added := num_calls - record.get("collectives_before", 0)) > 0:
        yield f"cost: {num_added} more collective call{'s' * (num_added > 1)}"
    if num_matmuls := record.get("chunked_matmuls"):
        yield f"cost: {num_matmuls} matmuls read their weights {record['chunks']} times"


def _format_change(before: int, after: int) -> str:
    if (change := round(after / before - 1, 2)) == 0:
        return f"{decimal(after)} (unchanged)"
    direction = "more" if change > 0 else "less"
    return f"{decimal(before)} -> {decimal(after)} ({abs(change):.0%} {direction})"


def _format_details(record: Record) -> Iterator[str]:
    yield from format_effects(record)
    for reason, count in record["left_alone"].items():
        yield f"{count} skipped: {reason}"
    if record["skipped"] and not record["left_alone"]:
        yield record["skipped"]
