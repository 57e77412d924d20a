import json

import pytest
import torch

from tests.support.command import MARKUP, invoke
from vllm_weft import settings
from vllm_weft.cli import diagnostics
from vllm_weft.ops import OPS
from vllm_weft.ops.samples import Inputs
from vllm_weft.plugin import detection


def run_doctor(**env):
    result = invoke("doctor", "--json", **env)
    output = json.loads(result.stdout)
    assert result.exit_code == (not output["ok"])
    findings = {finding["name"]: finding for finding in output["findings"]}
    return findings, {name: finding for name, finding in findings.items() if finding["fix"]}


def test_doctor_reports_no_problems_on_a_working_installation():
    findings, problems = run_doctor(VLLM_WEFT_VERIFY_MEMORY=" On ")

    assert not problems
    assert {*settings.ALL, *OPS, "platform", "vllm", "torch"} <= set(findings)
    assert findings["rms_norm"]["note"] == "matches its reference"
    sources = [
        findings[setting.name]["note"] for setting in (settings.VERIFY_MEMORY, settings.PASSES)
    ]
    assert sources == ["environment", "default"]


@pytest.mark.parametrize("op", OPS)
def test_doctor_sample_is_supported_by_the_kernel(op):
    sample = next(iter(OPS[op].samples.values()))(
        Inputs(diagnostics._NUM_SAMPLE_TOKENS, torch.bfloat16, "cpu")
    )

    assert OPS[op].check(*OPS[op].fill_defaults(sample)) is None


@pytest.mark.parametrize(
    ("env", "name", "message"),
    [
        ({"VLLM_WEFT_SP_MIN_TOKENS": "many"}, "VLLM_WEFT_SP_MIN_TOKENS", "integer"),
        ({"VLLM_WEFT_PASS": "none"}, "VLLM_WEFT_PASS", "Write VLLM_WEFT_PASSES"),
        ({"VLLM_WEFT_PASSES": "+nothing"}, "setting", "'nothing' is not one of"),
        ({"VLLM_WEFT_BACKEND": "quantum"}, "setting", "'quantum' is not one of"),
        ({"VLLM_CPU_KVCACHE_SPACE": "4G"}, "VLLM_CPU_KVCACHE_SPACE", "integer number of GiB"),
        ({"VLLM_WEFT_DISABLE": "maybe"}, "VLLM_WEFT_DISABLE", "not a boolean"),
    ],
)
def test_doctor_reports_an_invalid_variable_with_its_fix(env, name, message):
    _, problems = run_doctor(**env)

    assert list(problems) == [name]
    assert message in problems[name]["note"] + problems[name]["fix"]


@pytest.mark.parametrize(
    ("name", "value"), [("VLLM_WEFT_DISABLE", " True "), ("VLLM_PLUGINS", "other")]
)
def test_doctor_reports_a_disabled_plugin_and_no_kernel(name, value):
    findings, problems = run_doctor(**{name: value})

    assert list(problems) == ["platform"]
    assert problems["platform"]["value"] == "none"
    assert problems["platform"]["note"].startswith(f"the plugin is off: {name}")
    assert not findings.keys() & OPS.keys()


def test_doctor_reports_an_incorrect_kernel_with_a_workaround(monkeypatch):
    monkeypatch.setattr(OPS["rms_norm"], "launch", lambda kernels, x, *_: x.clone())

    _, problems = run_doctor()

    assert list(problems) == ["rms_norm"]
    assert "VLLM_WEFT_BACKEND=rms_norm=reference" in problems["rms_norm"]["fix"]


def test_doctor_reports_an_incompatible_version(monkeypatch):
    get_version = diagnostics._get_version
    monkeypatch.setattr(
        diagnostics, "_get_version", lambda n: "2.1.0+cpu" if n == "torch" else get_version(n)
    )

    assert run_doctor()[1]["torch"]["note"].startswith("vllm requires ==")


def test_doctor_prints_the_disabled_reason_without_markup(monkeypatch):
    monkeypatch.setattr(
        detection, "detect", lambda: detection.Detection(None, MARKUP, "Reinstall it.")
    )

    result = invoke("doctor")

    assert result.exit_code == 1
    assert f"platform: the plugin is off: {MARKUP}\n  Fix: Reinstall it." in result.stdout
