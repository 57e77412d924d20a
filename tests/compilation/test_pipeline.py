"""Pass selection, compile ranges, counts and the cache key, on real configs and with no engine."""

import json

import pytest
import torch
from torch import fx
from vllm import EngineArgs
from vllm.compilation import caching
from vllm.compilation.counter import compilation_counter

from tests.support.engine import SMALL_ENGINE, read_report
from tests.support.models import save_tiny_model
from vllm_weft import settings
from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.compilation.pipeline import Pipeline
from vllm_weft.compilation.session import UNRECORDED, Session
from vllm_weft.layers import ir_providers
from vllm_weft.plugin.worker_setup import set_up_model
from vllm_weft.selection import plan, source_hash
from vllm_weft.selection.feature import Kind
from vllm_weft.selection.features import list_features

SP = "sequence_parallel"
TP2 = {"tensor_parallel_size": 2}
SHARDED_MOE = TP2 | {"data_parallel_size": 2, "enable_expert_parallel": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_tiny_model("qwen3_moe", tmp_path_factory.mktemp("model")))


@pytest.fixture
def create_config(model, monkeypatch):
    def build(env=None, **arguments):
        for name, text in (env or {}).items():
            monkeypatch.setenv(name if name.startswith("VLLM") else settings.PREFIX + name, text)
        return EngineArgs(model=model, **SMALL_ENGINE | arguments).create_engine_config()

    return build


def get_compile_ranges(config):
    Pipeline(config).split_compile_ranges()
    return [
        (compile_range.start, compile_range.end)
        for compile_range in config.compilation_config.get_compile_ranges()
    ]


@pytest.mark.parametrize(
    ("threshold", "expected", "first_enabled"),
    [
        ("1", [(1, 64), (65, 256)], (1, 64)),
        ("2", [(1, 2), (3, 64), (65, 256)], (3, 64)),
        ("16", [(1, 15), (16, 64), (65, 256)], (16, 64)),
        ("65", [(1, 64), (65, 256)], (65, 256)),
        ("9999", [(1, 64), (65, 256)], None),
    ],
)
def test_a_threshold_joins_the_endpoints_that_the_user_set(
    create_config, threshold, expected, first_enabled
):
    env = {"SP_MIN_TOKENS": threshold, "PASSES": f"none,{SP}"}
    config = create_config(env, compilation_config={"compile_ranges_endpoints": [64]}, **TP2)
    pipeline = Pipeline(config)

    assert get_compile_ranges(config) == expected
    assert (
        next((r for r in expected if not pipeline.get_disabled_reason(SP, Tokens(*r))), None)
        == first_enabled
    )


@pytest.mark.parametrize(
    ("env", "arguments", "reason"),
    [
        ({"SP_MIN_TOKENS": "8"}, {}, "one tensor-parallel rank"),
        ({}, TP2, "VLLM_WEFT_SP_MIN_TOKENS turns it on"),
        ({"SP_MIN_TOKENS": "8", "PASSES": f"-{SP}"}, TP2, "turned off by VLLM_WEFT_PASSES"),
        ({"PASSES": "none"}, SHARDED_MOE, "turned off by VLLM_WEFT_PASSES"),
        ({"SP_MIN_TOKENS": "8"}, TP2 | {"enforce_eager": True}, "does not compile this model"),
    ],
)
def test_disabled_pass_has_a_reason_and_adds_no_range(create_config, env, arguments, reason):
    config = create_config(env, **arguments)

    assert reason in Pipeline(config).selections[SP]
    assert get_compile_ranges(config) == [(1, 256)]


def test_a_range_narrows_a_pass_and_never_widens_it(create_config):
    env = {"SP_MIN_TOKENS": "16", "PASSES": f"none,{SP}", "RANGES": f"{SP}=4-64"}
    config = create_config(env, **TP2)

    assert Pipeline(config).selections[SP] == Tokens(16, 64)
    assert get_compile_ranges(config) == [(1, 15), (16, 64), (65, 256)]
    assert "leaves out" in Pipeline(create_config({"RANGES": f"{SP}=1-8"}, **TP2)).selections[SP]


def test_the_rewrite_that_removes_a_collective_needs_no_setting(create_config):
    config = create_config(**SHARDED_MOE)
    assert Pipeline(config).selections[SP] == Tokens(1)

    # As on a GPU, where vLLM's fused all-reduce and norm takes the small ranges.
    passes = config.compilation_config.pass_config
    passes.fuse_allreduce_rms, passes.fi_allreduce_fusion_max_size_mb = True, 192 * 4 * 100 / 2**20
    assert Pipeline(config).selections[SP] == Tokens(101)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            {"PASSES": "+sequence_paralel"},
            f"VLLM_WEFT_PASSES.*'sequence_paralel' is not one of.*{SP}",
        ),
        ({"RANGES": "attention_prologue=1-8"}, "VLLM_WEFT_RANGES.*every token count, or for none"),
        ({"SP_MIN_TOKENS": "lots"}, "VLLM_WEFT_SP_MIN_TOKENS.*Allowed: an integer"),
    ],
)
def test_invalid_setting_fails_startup(create_config, env, message):
    with pytest.raises(ValueError, match=message):
        create_config(env)


def test_inductor_limits_are_passed_on_unless_the_user_set_them(create_config):
    env = {"SCORE_FUSION_MEMORY_THRESHOLD": "4096", "REALIZE_ACC_READS_SIZE_THRESHOLD": "99"}
    own = {"inductor_compile_config": {"realize_acc_reads_size_threshold": 7}}
    inductor = create_config(env, compilation_config=own).compilation_config.inductor_compile_config

    assert [inductor[name] for name in settings.INDUCTOR] == [4096, 7]
    with torch._inductor.config.patch(inductor):
        assert torch._inductor.config.loop_ordering_after_fusion


def test_settings_are_in_the_cache_key_but_the_report_is_not(create_config, monkeypatch, tmp_path):
    config = create_config()
    key = caching.aot_compile_hash_factors(config)

    monkeypatch.setenv(settings.REPORT.name, str(tmp_path / "report"))
    monkeypatch.setenv(settings.VERIFY_MEMORY.name, " Off ")
    assert caching.aot_compile_hash_factors(config) == key
    monkeypatch.setenv(settings.FUSION_MIN_BYTES.name, "5")
    assert caching.aot_compile_hash_factors(config) != key


@pytest.mark.parametrize("name", ["passes/any.py", "backends/kernels.so"])
def test_passes_and_kernels_are_in_the_cache_key(create_config, monkeypatch, tmp_path, name):
    config, keys = create_config(), []
    for directory, content in (("a", "old"), ("b", "old"), ("c", "new")):
        (tmp_path / directory / name).parent.mkdir(parents=True)
        (tmp_path / directory / name).write_text(content)
        monkeypatch.setattr(source_hash, "PACKAGE", tmp_path / directory)
        keys.append(caching.aot_compile_hash_factors(config))

    assert keys[0] == keys[1] != keys[2]


def test_plan_decisions_are_in_the_cache_key_but_measurements_are_not(create_config, monkeypatch):
    config = create_config()

    def compute_key(*fields):
        kernel_plan = plan.KernelPlan({"a": Tokens()}, {"a": {"shape": plan.ShapePlan(*fields)}})
        monkeypatch.setattr(plan, "_worker_plan", kernel_plan)
        return tuple(caching.aot_compile_hash_factors(config))

    assert compute_key(Tokens(1, 8), "x", {1: 1.5}) == compute_key(Tokens(1, 8), "x", {1: 1.6})
    assert compute_key("0.5x") == compute_key("0.6x")
    decisions = [(Tokens(1, 8), "x"), (Tokens(1, 4), "x"), (Tokens(1, 8), "y"), ("0.5x",)]
    assert len({compute_key(*fields) for fields in decisions}) == len(decisions)


class Twice(Pass):
    name, stage = "twice", Stage.AFTER_VLLM

    def rewrite(self, graph, tokens):
        outcome = Outcome(rewrites=2)
        outcome.peaks["peak_bytes_after"] = 100
        return outcome


class Never(Pass):
    name, stage, no_match = "never", Stage.AFTER_VLLM, "there is no such op"

    def rewrite(self, graph, tokens):
        return Outcome()


def test_cached_subgraphs_are_counted_or_reported_unknown(create_config, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    session = Session(Pipeline(create_config(), [Twice, Never]))
    module = fx.symbolic_trace(lambda x: x)

    for tokens, key, is_compiled in [
        ((1, 8), "a", True),
        ((1, 8), "a", False),
        ((9, 256), "b", False),
    ]:
        with session.compile_subgraph(module, Tokens(*tokens)) as subgraph:
            subgraph.cache_key = key
            if is_compiled:
                subgraph.run_stage(Stage.AFTER_VLLM, module.graph)

    records = json.loads(json.dumps(session.create_records()))
    assert [(record["pass"], record["rewrites"], record["skipped"]) for record in records] == [
        ("never", 0, "there is no such op"),
        ("twice", 4, None),
        ("never", None, UNRECORDED),
        ("twice", None, UNRECORDED),
    ]
    assert records[1]["peak_bytes_after"] == 100


@pytest.mark.parametrize(
    ("eager", "reason"), [(True, "--enforce-eager is set"), (False, "does not support")]
)
def test_a_model_that_is_not_compiled_is_reported(
    create_config, monkeypatch, tmp_path, eager, reason
):
    monkeypatch.setattr(compilation_counter, "num_models_seen", 0)
    config = create_config({"REPORT": str(tmp_path / "report")}, enforce_eager=eager)

    monkeypatch.setattr(plan, "_worker_plan", None)
    monkeypatch.setattr(ir_providers, "_ranges", {})
    set_up_model(config)

    report = read_report(tmp_path / "report")
    layer_kernels = [feature.name for feature in list_features(Kind.LAYER)]
    assert [record["pass"] for record in report] == [*layer_kernels, *Pipeline(config).passes]
    assert reason in report.get_record("attention_prologue", 256)["skipped"]
    assert reason in report.get_record("cpu_graph", 1)["skipped"]
    # Compiling would not enable this one.
    assert report.get_record(SP, 256)["skipped"] == "there is one tensor-parallel rank"
