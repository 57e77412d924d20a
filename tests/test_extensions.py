"""Backends and passes from other packages, and the example package in particular."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from vllm.config import VllmConfig

from tests.support.graphs import RewrittenFunction
from vllm_weft import extensions
from vllm_weft.compilation import fingerprint, pass_registry
from vllm_weft.compilation.base import Stage, Tokens
from vllm_weft.compilation.pipeline import Pipeline
from vllm_weft.ops import OPS, backend_registry
from vllm_weft.ops.compare import assert_matches_reference
from vllm_weft.ops.samples import Inputs

EXAMPLE = Path(__file__).parents[1] / "examples" / "weft-example"
CACHES = (
    extensions.get_entry_points,
    pass_registry.load_pass_classes,
    backend_registry._load_package,
)


@pytest.fixture(autouse=True)
def clear_caches():
    for cache in CACHES:
        cache.cache_clear()
    yield
    for cache in CACHES:
        cache.cache_clear()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The example's wheel, unpacked."""
    directory = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, directory / "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    shutil.unpack_archive(next(directory.glob("*.whl")), directory / "site", "zip")
    return directory / "site"


def test_example_backend_is_selected_for_one_op(site):
    env = os.environ | {"PYTHONPATH": str(site), "VLLM_WEFT_BACKEND": "rms_norm=Example"}
    output = subprocess.check_output(
        [sys.executable, "-m", "vllm_weft.cli", "doctor", "--json"], env=env
    )

    findings = {finding["name"]: finding for finding in json.loads(output)["findings"]}
    assert findings["rms_norm"]["value"] == "example"
    assert findings["rms_norm"]["note"] == "matches its reference"
    assert findings["add_rms_norm_"]["value"] != "example"
    assert findings["double_negation"]["section"] == "Extensions"


@pytest.mark.parametrize("name", ["rms_norm", "npu_add_rms_norm_bias", "add_rms_norm_"])
def test_example_kernel_matches_the_reference(site, monkeypatch, name):
    monkeypatch.syspath_prepend(site)
    kernels = backend_registry.load_kernels("example", OPS[name].file)

    assert kernels.__name__ == "weft_example.kernels.rms_norm"
    for sample in OPS[name].samples.values():
        assert_matches_reference(OPS[name], kernels, sample(Inputs(3, torch.float32, "cpu")))


def test_example_pass_joins_the_pipeline_and_the_cache_key(site, monkeypatch):
    monkeypatch.setenv("VLLM_WEFT_GRAPH_DIFF", "1")
    monkeypatch.setenv("VLLM_WEFT_PASSES", "none,double_negation")
    without = fingerprint.compute_fingerprint()
    monkeypatch.syspath_prepend(site)
    extensions.get_entry_points.cache_clear()
    pipeline = Pipeline(VllmConfig(compilation_config={"mode": 3, "backend": "inductor"}))

    def function(x):
        return x.neg().neg().sin(), x.cos().neg().neg()

    rewritten = RewrittenFunction(
        lambda graph: pipeline.run_stage(Stage.AFTER_VLLM, graph, Tokens(1, 8))["double_negation"]
    ).trace(function, x := torch.randn(4, 8))

    torch.testing.assert_close(rewritten(x), function(x))
    assert (rewritten.before["neg"], rewritten.after["neg"]) == (4, 2)
    assert (rewritten.outcome.rewrites, rewritten.outcome.left_alone.total()) == (1, 1)
    (diff,) = rewritten.outcome.diffs
    assert "-%neg_1 = " in diff
    assert fingerprint.compute_fingerprint() != without


@pytest.mark.parametrize(
    ("group", "name", "target", "cause"),
    [
        (extensions.PASSES, "gone", "no_such_module:Pass", "does not load .ModuleNotFoundError"),
        (extensions.PASSES, "odd", "json:loads", "is not a Pass"),
        (extensions.PASSES, "twin", "vllm_weft.compilation.passes.in_place:InPlace", "is taken"),
        (extensions.BACKENDS, "Triton", "json", "is taken"),
        (extensions.BACKENDS, "odd", "json", "is not a package with a function"),
    ],
)
def test_a_broken_extension_is_named(monkeypatch, group, name, target, cause):
    entries = {group: [EntryPoint(name, target, group)]}
    monkeypatch.setattr(extensions, "get_entry_points", lambda group: entries.get(group, []))

    with pytest.raises(extensions.ExtensionError, match=f"'{name}' in {group}.*{cause}"):
        pass_registry.load_pass_classes()
        backend_registry.unavailable(backend_registry.list_names()[-1], "cpu")
