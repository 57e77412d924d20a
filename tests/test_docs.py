"""The docs' figures match the data files, and their links resolve."""

import json
import re
import shutil

import pytest

from benchmarks.update_docs import ROOT, update_docs
from vllm_weft.benchmark.results import BenchmarkResult

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_tables_and_chart_are_up_to_date():
    assert not update_docs(ROOT, dry_run=True), "run python -m benchmarks.update_docs"


def test_new_bench_output_reaches_the_tables_and_the_chart(tmp_path):
    for name in ("docs", "benchmarks/results"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "README.md", tmp_path)
    samples = {"batch 1": [50, 50, 50], "batch 32": [90, 103, 110], "prefill": [200, 200, 200]}
    rows = [
        BenchmarkResult("wall time", case, "ms", {"stock": [100] * 3, "weft": times}).to_json()
        for case, times in samples.items()
    ]
    machine = {"platform": "cuda", "device": "cuda", "name": "New GPU", "versions": {}}
    run = {"subject": "new-model", "machine": machine, "rows": rows}
    (tmp_path / "benchmarks/results/model/new.json").write_text(json.dumps(run))

    updated = update_docs(tmp_path)

    assert {"README.md", "benchmarks.md", "speed.svg"} <= {path.name for path in updated}
    assert "**2.00x** batch 1 | **0.50x** prefill" in (tmp_path / "README.md").read_text()
    assert "| batch 32 | ≈0.97x (100) |" in (tmp_path / "docs/benchmarks.md").read_text()
    assert "New GPU: new-model" in (tmp_path / "docs/speed.svg").read_text()
    assert not update_docs(tmp_path, dry_run=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_relative_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, name
