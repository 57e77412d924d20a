"""The docs' list of models is what the sweep over all architectures gives."""

import json
import subprocess
import sys

import pytest

from benchmarks.tables import ARCHITECTURES_FILE
from benchmarks.update_docs import ROOT


@pytest.mark.matrix
def test_each_architecture_has_its_published_result(tmp_path):
    command = [sys.executable, "-m", "tests.plugin.cpu.architectures.sweep", str(tmp_path)]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    results = [json.loads(line) for line in lines if line.startswith('["')]

    assert not [result for result in results if result[1] not in ("matches", "refused")]
    published = (ROOT / "benchmarks" / "results" / ARCHITECTURES_FILE).read_text().splitlines()
    assert results == list(map(json.loads, published))
