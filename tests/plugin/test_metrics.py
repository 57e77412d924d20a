"""The start-up line and the Prometheus metrics."""

import asyncio
import random
import time
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import requests
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engine import serve
from tests.support.models import random_prompts, save_tiny_model
from vllm_weft.plugin import engine_status, metrics
from vllm_weft.report import writer
from vllm_weft.report.records import Outcome, Tokens, create_record, create_skipped_record
from vllm_weft.report.summary import summarize_records

ENGINE = {"model_name": "m", "engine": "0"}
REASON = 'a "quoted"\nreason'


def create_records(name, active, inactive=(), model="backbone"):
    records = [create_record(name, Tokens(*r), Outcome(3, {REASON: 2}), "") for r in active]
    records += [create_skipped_record(name, Tokens(*r), "it is off") for r in inactive]
    return [record | {"model": model} for record in records]


RECORDS = [
    *create_records("small", [(1, 4), (5, 8)], [(9, 64)]),
    *create_records("large", [(9, 64)], [(1, 8)]),
    *create_records("unused", [], [(1, 64)]),
]


def test_summary_ranges_hold_exactly_the_active_token_counts():
    rng = random.Random(0)
    for _ in range(200):
        active = [sorted(rng.choices(range(1, 30), k=2)) for _ in range(rng.randint(1, 5))]

        (feature,) = summarize_records(create_records("name", active, [(1, 30)]))

        counts = [n for tokens in feature.ranges for n in range(tokens.start, tokens.end + 1)]
        assert counts == sorted({n for start, end in active for n in range(start, end + 1)})
        assert feature.reason is None


def test_one_line_is_logged_for_the_layer_and_graph_records(monkeypatch):
    monkeypatch.setattr(writer, "status", writer.WorkerStatus("1.2", "cuda", "norms in Triton"))
    config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_index=0))

    with mock.patch.object(writer.logger, "info") as log:
        writer.write_records(config, RECORDS[:3], model="backbone", cached=False, is_final=False)
        writer.write_records(config, RECORDS[3:], model="backbone", cached=False)

    (call,) = log.call_args_list
    assert call.args[1].startswith(
        "vllm-weft 1.2 on cuda. Kernels: norms in Triton. "
        "Active: small for 1 to 8 tokens, large for 9 to 64 tokens."
    )


def test_metrics_give_features_fallbacks_and_steps_by_range():
    registry, scheduler = CollectorRegistry(), SimpleNamespace(update_from_output=lambda _, x: x)
    core, exporter = SimpleNamespace(scheduler=scheduler), metrics.Metrics(registry)
    status = writer.WorkerStatus("1.2", "cuda", "none", RECORDS)
    exporter.record_status(("m", "0"), vars(status))

    for token_counts in ([], [1, 0, 8, 9], [8]):
        for count in token_counts:
            output = SimpleNamespace(total_num_scheduled_tokens=count)
            assert scheduler.update_from_output(output, "result") == "result"
        exporter.record_steps(("m", "0"), engine_status.drain_step_counts(core))

    def get_value(name, **labels):
        return registry.get_sample_value(f"vllm_weft:{name}", ENGINE | labels)

    assert get_value("info", version="1.2", platform="cuda", kernels="none") == 1
    assert get_value("feature_active", feature="small", first_token_count="1", last_token_count="8")
    assert get_value("feature_inactive", feature="unused", reason="it is off") == 1
    assert get_value("fallbacks", feature="large", reason=REASON) == 2
    assert get_value("steps_total") == 4
    assert [get_value("feature_steps_total", feature=name) for name in ("small", "large")] == [3, 1]


def test_a_failed_poll_is_logged_and_not_raised():
    engine = mock.Mock(errored=False)
    engine.engine_core.engine_ranks_managed = [0]
    engine.engine_core.call_utility_all_async.side_effect = Exception("no such method")

    with mock.patch.object(metrics.logger, "warning") as log:
        asyncio.run(metrics._poll_engines(weakref.ref(engine), "m"))

    assert "no such method" in repr(log.call_args)


def sum_samples(url, name, **labels):
    families = text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=60).text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"vllm_weft:{name}" and labels.items() <= sample.labels.items()
    )


@pytest.mark.parametrize(
    ("options", "num_engines"),
    [
        pytest.param(["--enforce-eager"], 1, marks=pytest.mark.slow),
        pytest.param(
            ["--enforce-eager", "-dp=2", "--api-server-count=2"], 2, marks=pytest.mark.matrix
        ),
        pytest.param(["-tp=2"], 1, marks=pytest.mark.matrix),
    ],
)
def test_a_server_exports_its_status_and_counts_its_steps(tmp_path, options, num_engines):
    env = {"VLLM_WEFT_SP_MIN_TOKENS": "16"}
    with serve(save_tiny_model("qwen3", tmp_path), *options, env=env) as server:
        for prompt in random_prompts(15, 16):
            server.complete(prompt)  # One prefill step and three decode steps.
        deadline = time.monotonic() + 60
        while sum_samples(server.url, "steps_total") < 8 and time.monotonic() < deadline:
            time.sleep(0.2)

        assert sum_samples(server.url, "steps_total") == 8
        assert sum_samples(server.url, "info") == num_engines
        num_steps = sum_samples(server.url, "feature_steps_total", feature="sequence_parallel")
        assert num_steps == ("-tp=2" in options)
        assert (server.directory / "log").read_text().count(". Kernels: ") == num_engines
