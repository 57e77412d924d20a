"""Rebuilds the docs' tables and the README's chart from benchmarks/results/.

    python -m benchmarks.update_docs

A table stands between the lines `<!-- results: NAME -->` and `<!-- end -->`.
`tables.format_block` lists the names.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.tables import Comparison, format_block, load_comparisons
from vllm_weft.cli.chart import CHART_STYLE

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^(<!-- results: (\S+) -->\n).*?^(?=<!-- end -->$)", re.DOTALL | re.MULTILINE)
# The legend's label for each marker. A workload gets the first pattern that matches it.
_MARKERS = {
    ("decode, up to 4 requests", "o"): r"decode|batch [1-4]\b",
    ("larger batches", "s"): "batch",
    ("prefill", "^"): "",
}


def update_docs(root: Path, *, dry_run: bool = False) -> list[Path]:
    """Rewrite the files that are out of date, and return their paths."""
    results = root / "benchmarks" / "results"
    stale_paths = []
    for path in (root / "README.md", *sorted(root.glob("docs/*.md"))):
        text = path.read_text()
        updated = _BLOCK.sub(lambda m: f"{m[1]}\n{format_block(results, m[2])}\n\n", text)
        if updated != text:
            stale_paths.append(path)
            if not dry_run:
                path.write_text(updated)
    comparisons = list(load_comparisons(results))
    # The chart's bytes depend on matplotlib's version, so it records a digest of its data.
    digest = hashlib.sha256(repr(comparisons).encode()).hexdigest()
    if digest not in (chart := root / "docs" / "speed.svg").read_text():
        stale_paths.append(chart)
        if not dry_run:
            _save_chart(comparisons, chart, digest)
    return stale_paths


def _save_chart(comparisons: Sequence[Comparison], path: Path, digest: str) -> None:
    points: dict[tuple[str, str], list[tuple[float, int]]] = {key: [] for key in _MARKERS}
    for index, comparison in enumerate(comparisons):
        for workload, speedup in comparison.speedups.items():
            key = next(key for key, pattern in _MARKERS.items() if re.match(pattern, workload))
            points[key].append((speedup, index))
    with matplotlib.rc_context(CHART_STYLE):
        figure = Figure(figsize=(9, 1 + 0.26 * len(comparisons)), layout="constrained")
        axes = figure.subplots()
        for (label, marker), pairs in points.items():
            axes.scatter(*zip(*pairs, strict=True), marker=marker, label=label, alpha=0.75)
        axes.set_xscale("log")
        ticks = 0.6, 0.8, 1, 1.25, 1.5, 2, 3, 5
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.minorticks_off()
        labels = [
            f"{comparison.device}: {comparison.model} vs {comparison.baseline}"
            for comparison in comparisons
        ]
        axes.set_yticks(range(len(labels)), labels)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlabel("end-to-end speedup of each measured workload")
        axes.grid(axis="y", alpha=0.3)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper right")
        figure.savefig(path, metadata={"Date": None, "Description": f"data sha256 {digest}"})


if __name__ == "__main__":
    for updated_path in update_docs(ROOT):
        print(f"Updated {updated_path.relative_to(ROOT)}")
