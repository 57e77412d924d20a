"""`python -m benchmarks.gpu`, on tiny shapes."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from benchmarks import gpu
from benchmarks.update_docs import ROOT, update_docs
from tests.support.engine import CALIBRATION_ENV

pytestmark = pytest.mark.gpu


def test_each_kind_of_step_writes_a_file_that_the_docs_show(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    results = shutil.copytree(gpu.RESULTS, tmp_path / "benchmarks" / "results")
    for step in gpu.list_steps(0):
        (results / f"{step.name}.json").unlink(missing_ok=True)

    command = [sys.executable, "-m", "benchmarks.gpu", "--smoke", f"--output={results}"]
    subprocess.run(command, cwd=ROOT, env=os.environ | CALIBRATION_ENV, check=True)
    update_docs(tmp_path)

    page = (tmp_path / "docs" / "benchmarks.md").read_text()
    assert "| tiny-moe | batch 2, 8 + 4 | 4 |" in page and "experts, 2 of 8, 64 x 64" in page
    assert "| tiny-moe | stock vLLM |" in (tmp_path / "README.md").read_text()
    (kernels,) = json.loads((results / "model" / "tiny-moe.json").read_text())["kernels"].values()
    assert kernels["weft"].keys() - kernels["stock"].keys()
