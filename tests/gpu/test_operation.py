"""What an operator uses on a GPU: restarts, `/metrics`, VLLM_WEFT_DISABLE and `explain --check`."""

import json
import re
import time

import pytest

from tests.gpu import support
from tests.gpu.test_engines import SHAPE
from tests.support import models
from tests.support.command import invoke
from tests.support.engine import CALIBRATION_ENV, SMALL_ENGINE, format_flags, get_python_path, serve

pytestmark = pytest.mark.gpu

PASSES = ["attention_prologue", "few_token_linear", "decode_attention"]
# Start-up runs no step of 2 to 8 tokens.
ENGINE = {
    **SMALL_ENGINE,
    **support.GPU_ENGINE,
    "max_model_len": 96,
    "max_num_batched_tokens": 96,
    "max_num_seqs": 1,
    "compilation_config": support.create_compilation_config(1),
}


@pytest.fixture
def model(tmp_path):
    return models.save_tiny_model("qwen3", tmp_path / "model", **SHAPE)


def wait_for_step_count(server, feature):
    pattern = rf'^vllm_weft:feature_steps_total{{.*feature="{feature}".*}} ([1-9]\d*)'
    deadline = time.monotonic() + 60
    while not re.search(pattern, metrics := server.get_metrics(), re.MULTILINE):
        assert time.monotonic() < deadline, metrics
        time.sleep(0.5)


def test_cold_warm_and_disabled_servers_share_one_cache(model, tmp_path):
    def start(**env):
        env |= {"VLLM_SERVER_DEV_MODE": "1"}
        return serve(model, env=env, cache=tmp_path / "cache", engine_args=ENGINE)

    def complete_and_trace(server):
        server.call_workers("mark_start_of_serving")
        server.call_workers("start_trace")
        completions = list(map(server.complete, models.random_prompts(3, 8)))
        assert not server.call_workers("get_launch_record")[0]["compiled_while_serving"]
        return completions, server.call_workers("stop_trace")[0]

    results = []
    for is_warm in (False, True):
        with start() as server:
            results.append(complete_and_trace(server))
            wait_for_step_count(server, "few_token_linear")
            assert 'platform="cuda"' in server.get_metrics()
            assert server.report.get_record("few_token_linear", 1)["cached"] == is_warm
    with start(VLLM_WEFT_DISABLE="1") as server:
        _, stock_trace = complete_and_trace(server)
        assert "vllm_weft:" not in server.get_metrics() and not server.report
        assert "vllm-weft is off" in server.log

    (cold_completions, cold_trace), (warm_completions, warm_trace) = results
    assert cold_completions == warm_completions
    for trace in (cold_trace, warm_trace):
        assert "_tensor_core_linear" in trace
        for name in PASSES:
            support.assert_launched(name, trace, stock_trace, min_launches=2)


def test_explain_check_passes_against_stock(model):
    flags = [*format_flags(ENGINE), "--prompt=short", "--max-tokens=4", "--check", "--json"]
    env = CALIBRATION_ENV | {"PYTHONPATH": get_python_path()}

    result = invoke("explain", str(model), *flags, **env)

    assert result.exit_code == 0, result.output
    check = json.loads(result.stdout)["check"]
    assert check["baseline"] == "stock vLLM" and not check["unreached"]
    # Equal logprobs would mean that both engines ran the same kernels.
    assert 0 < check["largest_difference"] < check["tolerance"]
