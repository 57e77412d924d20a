"""When the overlaps and the int8 collectives run, on real configs and with no engine."""

import pytest
from vllm import EngineArgs
from vllm.platforms import current_platform

from tests.support.engine import SMALL_ENGINE
from tests.support.models import save_tiny_model
from vllm_weft import settings
from vllm_weft.compilation.base import Tokens
from vllm_weft.compilation.pipeline import Pipeline
from vllm_weft.plugin.ascend.passes import adapt_selection
from vllm_weft.selection import overlap
from vllm_weft.selection.features import resolve_plan

OVERLAP = "collective_overlap"
TWO_HOSTS = {"nnodes": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_tiny_model("qwen3_moe", tmp_path_factory.mktemp("model")))


@pytest.fixture
def create_config(model, monkeypatch):
    def build(min_tokens=None, device="cpu", **arguments):
        if min_tokens:
            monkeypatch.setenv(settings.OVERLAP_MIN_TOKENS.name, str(min_tokens))
        arguments = SMALL_ENGINE | {"tensor_parallel_size": 2} | arguments
        config = EngineArgs(model=model, **arguments).create_engine_config()
        config.device_config.device_type = device
        return config

    return build


@pytest.mark.parametrize(
    ("arguments", "start"),
    [
        (TWO_HOSTS, 128),
        ({"device": "cuda"}, 512),
        ({"device": "cuda", "data_parallel_size": 2}, 512),
        (TWO_HOSTS | {"min_tokens": 200}, 200),
        ({"min_tokens": 129, "device": "cuda"}, 129),
    ],
)
def test_overlap_is_a_candidate_from_its_threshold(create_config, arguments, start):
    config = create_config(**arguments)

    assert Pipeline(config).selections[OVERLAP] == Tokens(start)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({}, "on one host"),
        (TWO_HOSTS | {"pipeline_parallel_size": 2}, "on one host"),
        ({"min_tokens": 16, "tensor_parallel_size": 1}, "one tensor-parallel rank"),
        ({"min_tokens": 130, "device": "cuda"}, "raise --max-num-batched-tokens"),
    ],
)
def test_overlap_is_off_with_a_reason(create_config, arguments, reason):
    assert reason in Pipeline(create_config(**arguments)).selections[OVERLAP]


def test_overlap_is_off_on_ascend(create_config):
    assert "HCCL" in adapt_selection(OVERLAP, create_config(min_tokens=16), Tokens)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"data_parallel_size": 2}, "other data-parallel ranks"),
        ({"enable_lora": True}, "LoRA"),
    ],
)
def test_moe_layer_that_depends_on_the_batch_is_not_chunked(create_config, arguments, reason):
    assert overlap.get_unchunked_moe_reason(create_config(enable_expert_parallel=True)) is None
    assert reason in overlap.get_unchunked_moe_reason(create_config(**arguments))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, Tokens(128)),
        ({"device": "cuda"}, Tokens(512)),
        ({"min_tokens": 9}, Tokens(9)),
        ({"data_parallel_size": 1}, "it is for MoE models with data_parallel_size above 1"),
        ({"enable_lora": True}, "LoRA selects adapters by token index"),
    ],
)
def test_expert_overlap_candidates(create_config, arguments, expected):
    config = create_config(**{"data_parallel_size": 2} | arguments)

    assert resolve_plan(config).selections["expert_overlap"] == expected


def test_only_its_own_setting_enables_int8_collectives(create_config, monkeypatch):
    monkeypatch.setenv(settings.PASSES.name, "+int8_collectives")
    assert "changes results" in resolve_plan(create_config()).selections["int8_collectives"]

    monkeypatch.setenv(settings.INT8_MIN_TOKENS.name, " 16\r\n")
    assert resolve_plan(create_config()).selections["int8_collectives"] == Tokens(16)


@pytest.mark.parametrize("is_elastic", [False, True])
def test_int8_communicator_follows_the_plan(create_config, monkeypatch, is_elastic):
    monkeypatch.setenv(settings.INT8_MIN_TOKENS.name, "16")
    config = create_config()
    config.parallel_config.enable_elastic_ep = is_elastic
    monkeypatch.setattr("vllm_weft.selection.plan._worker_plan", resolve_plan(config))

    assert ("Int8" in current_platform.get_device_communicator_cls()) != is_elastic
