"""`explain` on real CPU engines."""

import json

import pytest

from tests.conftest import HAS_GPU
from tests.support.command import invoke
from tests.support.engine import SMALL_ENGINE, format_flags, get_python_path
from tests.support.models import save_tiny_model
from tests.support.quantized_models import save_fp8_model

pytestmark = pytest.mark.skipif(HAS_GPU, reason="needs the CPU platform")


@pytest.fixture
def explain(tmp_path):
    model = str(save_tiny_model("qwen3", tmp_path))
    flags = [*format_flags(SMALL_ENGINE), "--prompt=short", "--max-tokens=4"]
    return lambda *more: invoke("explain", model, *flags, *more, PYTHONPATH=get_python_path())


@pytest.mark.slow
def test_check_finds_a_kernel_that_is_wrong_only_for_long_prompts(explain):
    extension = "--worker-extension-cls=tests.support.faulty_kernel.Extension"

    result = explain("--check", "--json", "--enforce-eager", extension)

    check = json.loads(result.stdout)["check"]
    verdicts = {case["case"]: case["ok"] for case in check["cases"]}
    assert check["same_tokens"]
    assert verdicts["65 prompt tokens"] is False
    assert result.exit_code == 1


@pytest.mark.matrix
def test_check_passes_and_lora_is_named_as_the_reason_for_not_compiling(explain):
    result = explain("--check", "--enable-lora")

    assert result.exit_code == 0, result.output
    assert "LoRA runs eagerly on a CPU" in result.stdout
    assert "Loading the weights" in result.stderr


@pytest.mark.matrix
def test_a_refusal_is_one_line_with_the_next_step(explain):
    result = explain("--kv-cache-dtype=fp8", "--verbose")

    assert result.exit_code == 1
    assert result.stderr.endswith("does not support --kv-cache-dtype fp8. Remove that flag.\n")
    assert "input_value" not in result.output


@pytest.mark.slow
def test_check_passes_on_fp8_weights_and_the_summary_is_true(tmp_path):
    model = save_fp8_model(tmp_path, "qwen3", "compressed-tensors", "channel").model
    flags = [*format_flags(SMALL_ENGINE), "--prompt=short", "--max-tokens=4", "--enforce-eager"]

    result = invoke("explain", str(model), *flags, "--check", "--json")

    assert result.exit_code == 0, result.output
    assert "it/s" not in result.stderr
    output = json.loads(result.stdout)
    assert "quantized_linear" in output["plugin"]["kernels"]
    assert "experts" not in output["plugin"]["kernels"]
    reasons = {record["pass"]: record["skipped"] for record in output["report"]}
    assert reasons["sequence_parallel"] == "there is one tensor-parallel rank"
    assert reasons["norm_fp8"] == reasons["few_token_linear"] == "it is for NVIDIA GPUs"
    assert "--enforce-eager" in reasons["attention_prologue"]
