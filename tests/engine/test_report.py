"""The report of single-rank engines, and the cache of its records."""

import functools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.engine import generate, run_engine
from vllm_weft.compilation.base import Outcome
from vllm_weft.compilation.session import UNRECORDED
from vllm_weft.report import report_cache

PROMPTS = models.random_prompts(1, 41)
job = functools.partial(generate, prompts=PROMPTS)


@pytest.mark.slow
def test_peak_estimate_matches_measurement_on_a_reordered_dense_model(get_tiny_model):
    env = {"VLLM_WEFT_VERIFY_MEMORY": "1", "VLLM_WEFT_PASSES": "+memory_order"}
    run = run_engine(get_tiny_model("qwen3"), job, env=env)

    models.assert_matches_transformers(get_tiny_model("qwen3"), PROMPTS, run.result)
    peak, order = (
        run.report.get_record("peak_memory", 256),
        run.report.get_record("memory_order", 256),
    )
    assert peak["peak_bytes_after"] == pytest.approx(peak["peak_bytes_measured"], rel=0.05)
    assert not peak["left_alone"]
    assert 0 < order["peak_bytes_after"] <= order["peak_bytes_before"]
    assert (
        run.report.get_record("sequence_parallel", 1)["skipped"]
        == "there is one tensor-parallel rank"
    )


@pytest.mark.matrix
def test_report_gives_the_skip_reason_for_an_uncompiled_model(get_tiny_model):
    run = run_engine(get_tiny_model("qwen3"), job, enforce_eager=True)

    assert (
        "vLLM does not compile this model"
        in run.report.get_record("sequence_parallel", 1)["skipped"]
    )


@pytest.mark.matrix
def test_an_engine_starts_from_a_cache_with_truncated_records(get_tiny_model, tmp_path):
    run_engine(get_tiny_model("qwen3"), job, cache=tmp_path)
    paths = list(tmp_path.rglob("weft/*.json"))
    assert paths
    for path in paths:
        path.write_bytes(b"")

    run = run_engine(get_tiny_model("qwen3"), job, cache=tmp_path)

    models.assert_matches_transformers(get_tiny_model("qwen3"), PROMPTS, run.result)
    record = run.report.get_record("in_place", 1)
    assert (record["cached"], record["rewrites"], record["skipped"]) == (True, None, UNRECORDED)


@pytest.fixture
def record_path(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    return tmp_path / "weft" / "key.json"


def test_a_corrupt_record_is_a_cache_miss(record_path):
    outcomes = {"in_place": Outcome(777, totals=Counter(launches_saved=2))}
    report_cache.save_record("key", outcomes)
    assert report_cache.load_outcomes("key") == outcomes
    content = record_path.read_bytes()
    truncated = [content[:length] for length in range(len(content))]
    replaced = [b"\0" * 64, b"\xff\xfe\xfd", b"{}", b"[1]", content.replace(b"777", b"778")]

    for corrupt in truncated + replaced:
        record_path.write_bytes(corrupt)
        assert report_cache.load_outcomes("key") is None, corrupt


def test_an_unwritable_record_is_a_cache_miss(record_path):
    record_path.mkdir(parents=True)

    report_cache.save_record("key", [1])

    assert report_cache.load_record("key") is None


def test_concurrent_writers_never_expose_a_partial_record(record_path):
    records = [[index] * 2000 * index for index in (1, 2, 3)]

    def save_and_load(record):
        report_cache.save_record("key", record)
        return report_cache.load_record("key")

    with ThreadPoolExecutor(3) as executor:
        assert all(loaded in records for loaded in executor.map(save_and_load, records * 30))
