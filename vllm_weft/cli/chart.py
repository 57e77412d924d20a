"""A benchmark's speedups as a bar chart; its times, if it ran no alternative to the plugin."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from vllm_weft.benchmark.results import REFERENCE_VARIANT, WEFT_VARIANT, BenchmarkResult

# Labels are not parsed as math, and an SVG file stores them as text.
CHART_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "weft"}


def save_chart(title: str, results: Sequence[BenchmarkResult], path: Path) -> None:
    sections = list(dict.fromkeys(result.section for result in results))
    has_alternative = all(result.baseline != REFERENCE_VARIANT for result in results)
    if has_alternative:
        values = [0 if result.caveat == "too noisy" else result.speedup for result in results]
        labels = [result.format_speedup() for result in results]
    else:
        values = [result.get_median(WEFT_VARIANT) for result in results]
        labels = [
            f"{value:.0f} {result.unit}" for value, result in zip(values, results, strict=True)
        ]
    with matplotlib.rc_context(CHART_STYLE):
        figure = Figure(figsize=(8, 1.2 + 0.26 * len(results)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            range(len(results)),
            values,
            tick_label=[f"{result.section}: {result.case}" for result in results],
            color=[f"C{sections.index(result.section)}" for result in results],
        )
        axes.bar_label(bars, labels, padding=3)
        if has_alternative:
            axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlabel("speedup over the fastest alternative" if has_alternative else "time")
        axes.margins(x=0.4, y=0.01)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(title)
        figure.savefig(path)
