"""The CPU platform and sequence parallelism in a vLLM 0.35 engine. `.ci/ascend` runs this file."""

import functools

import vllm

from tests.support import models
from tests.support.engine import generate, run_engine

PROMPTS = models.random_prompts(1, 3, 16)


def test_sequence_parallel_engine_matches_transformers(tmp_path):
    assert vllm.__version_tuple__[:2] == (0, 35)
    model = models.save_tiny_model("qwen3_moe", tmp_path)

    run = run_engine(
        model,
        functools.partial(generate, prompts=PROMPTS),
        env={"VLLM_WEFT_SP_MIN_TOKENS": "1"},
        tensor_parallel_size=2,
    )

    assert run.report.get_record("sequence_parallel", 1)["rewrites"]
    models.assert_matches_transformers(model, PROMPTS, run.result)
