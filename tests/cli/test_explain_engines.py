"""`explain` on real CPU engines."""

import json

import pytest

from tests.conftest import HAS_GPU
from tests.support.command import invoke
from tests.support.engine import SMALL_ENGINE, format_flags, get_python_path
from tests.support.models import save_tiny_model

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
