"""When the overlap runs, on real configs and with no engine."""

import pytest
from vllm import EngineArgs

from tests.support.engine import SMALL_ENGINE
from tests.support.models import save_tiny_model
from vllm_weft import settings
from vllm_weft.compilation.base import Tokens
from vllm_weft.compilation.pipeline import Pipeline
from vllm_weft.plugin.ascend.passes import adapt_selection
from vllm_weft.selection import overlap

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
        ({"device": "cuda", "data_parallel_size": 2}, "with data parallelism"),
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
