"""The passes, attached through the real vllm-ascend and npugraph_ex, on two ranks.

Every run also compares the compiled model with its eager self, at 1 to 1024 tokens.
"""

import contextlib
from pathlib import Path

import pytest
import torch

from tests.ascend.machine import HAS_NPU, needs_packages
from tests.ascend.ranks import AscendRanks

pytestmark = [
    needs_packages,
    pytest.mark.skipif(HAS_NPU and torch.npu.device_count() < 2, reason="needs two NPUs"),
]
SP = "sequence_parallel"
PASSES = (SP, "in_place", "memory_order")
EVERY_TOKEN_COUNT = {"VLLM_WEFT_SP_MIN_TOKENS": "1"}
# The config in which vllm-ascend gives each rank's MoE layers a shard of the tokens.
SHARDED_MOE = {
    "is_moe": True,
    "enable_expert_parallel": True,
    "additional_config": {"enable_flashcomm1": True},
}


@pytest.fixture(scope="module")
def ranks():
    with contextlib.closing(AscendRanks(2)) as pool:
        yield pool


@pytest.fixture(params=[True, False], ids=["npugraph_ex", "pass manager"])
def compiled(request, ranks, tmp_path):
    def on_rank(body, env, options, hooks):
        from tests.ascend import models
        from vllm_weft.compat import vllm_ascend

        with pytest.MonkeyPatch.context() as patch:
            if not hooks:  # As if the host had renamed them.
                patch.setattr(vllm_ascend, "_HOOKS", ("renamed", "renamed"))
                patch.setattr(vllm_ascend, "_MANAGER", f"{vllm_ascend._MANAGER}Renamed")
            return models.check(body, tmp_path, env, options)

    def run(body, env=None, hooks=True, split=False, **options):
        options |= {"npugraph_ex": request.param, "split": split}
        return ranks.run(2, on_rank, body, env or {}, options, hooks)[0]

    return run


@pytest.mark.parametrize("split", [False, True], ids=["full graph", "split at attention"])
def test_a_dense_model_is_sharded_from_sp_min_tokens(compiled, split):
    run = compiled("dense", {"VLLM_WEFT_SP_MIN_TOKENS": "1000"}, split=split)

    assert run.get_record(SP, 999)["skipped"] == "it runs for 1000 or more tokens"
    line = run.get_record(SP, 1000)
    assert line["rewrites"] == 4
    assert line["bytes_per_token_after"] == line["bytes_per_token_before"]
    assert run.get_record("attention_prologue")["skipped"] == "it has no kernel for Ascend"


def test_the_default_makes_only_the_rewrite_that_removes_a_collective(compiled):
    line = compiled("moe", split=True, **SHARDED_MOE).get_record(SP, 1)

    assert line["rewrites"] == 2
    assert line["left_alone"] == {"sharding it would remove no collective": 1}
    # In all-gathers: two all-reduces and an all-gather are 5, and the rewrite removes one.
    assert 5 * line["bytes_per_token_after"] == 4 * line["bytes_per_token_before"]


def test_each_norm_op_and_all_three_outputs_work_on_shards(compiled):
    line = compiled("every_norm", EVERY_TOKEN_COUNT).get_record(SP, 1)

    assert (line["rewrites"], line["left_alone"]) == (4, {})


def test_all_gather_follows_quantization(compiled):
    line = compiled("quantized", EVERY_TOKEN_COUNT).get_record(SP)

    assert line["rewrites"] == 2
    assert line["bytes_per_token_after"] < line["bytes_per_token_before"]


def test_conditional_all_reduce_runs_in_place_and_is_not_sharded(compiled):
    run = compiled("maybe_reduced", EVERY_TOKEN_COUNT, is_moe=True)

    assert "no all-reduce under all-to-all dispatch" in run.get_record(SP)["skipped"]
    assert run.get_record("in_place")["rewrites"] == 2


def test_graph_sharded_by_vllm_ascend_is_skipped(compiled):
    line = compiled("already_sharded", EVERY_TOKEN_COUNT, split=True).get_record(SP)

    assert line["skipped"] == "vllm-ascend has sharded the graph already, with reduce_scatter"


def test_multi_stream_graph_is_skipped(compiled):
    run = compiled("two_streams", EVERY_TOKEN_COUNT)

    assert all("several streams" in run.get_record(name)["skipped"] for name in PASSES)


def test_the_memory_order_lowers_the_peak(compiled):
    run = compiled("high_peak_order")

    line = run.get_record("memory_order")
    assert line["peak_bytes_after"] < line["peak_bytes_before"]
    assert "VLLM_WEFT_SP_MIN_TOKENS turns it on" in run.get_record(SP)["skipped"]


def test_a_write_in_place_does_not_reach_an_earlier_concatenation(compiled):
    assert compiled("cat_then_mutate", is_moe=True).get_record("in_place")["rewrites"] == 1


def test_ir_ops_use_the_weft_provider(compiled):
    run = compiled("ir_ops", is_moe=True)

    graph = next(Path(run.cache_directory).rglob("computation_graph.py")).read_text()
    for name in ("rms_norm", "add_rms_norm_", "rotated"):
        assert f"torch.ops.weft.{name}" in graph
    assert run.get_record("in_place")["rewrites"] == 1
    assert "VLLM_WEFT_SP_MIN_TOKENS turns it on" in run.get_record(SP)["skipped"]


def test_the_passes_are_in_the_cache_key(compiled):
    cold, warm = (compiled("moe", **SHARDED_MOE) for _ in range(2))
    changed = compiled("moe", {"VLLM_WEFT_PASSES": f"-{SP}"}, **SHARDED_MOE)

    assert [run.get_record(SP)["cached"] for run in (cold, warm, changed)] == [False, True, False]
    assert [run.get_record(SP)["rewrites"] for run in (cold, warm, changed)] == [2, 2, 0]
    assert cold.cache_directory == warm.cache_directory != changed.cache_directory


def test_missing_hook_is_reported(compiled):
    run = compiled("moe", is_moe=True, hooks=False)

    for name in PASSES:
        assert (run.get_record(name)["rewrites"], "has no" in run.get_record(name)["skipped"]) == (
            0,
            True,
        )


def test_eager_mode_is_reported(compiled):
    run = compiled("moe", is_moe=True, enforce_eager=True)

    assert all("does not compile" in run.get_record(name)["skipped"] for name in PASSES)


def test_quantized_all_reduce_is_kept(compiled):
    options = {"quantized_all_reduce_config": {"enable": True, "min_numel": 1 << 30}}
    run = compiled("moe", EVERY_TOKEN_COUNT, is_moe=True, additional_config=options)

    assert "quantized all-reduce" in run.get_record(SP)["skipped"]
