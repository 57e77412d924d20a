import os
import random
from pathlib import Path

import pytest
from vllm import envs
from vllm.platforms.interface import Platform

from vllm_weft import settings
from vllm_weft.plugin import environment
from vllm_weft.settings import PASSES, RANGES, REPORT, SP_MIN_TOKENS, VERIFY_MEMORY, SettingError


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    for name in [name for name in os.environ if name.startswith(settings.PREFIX)]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("setting", "text", "expected"),
    [
        (SP_MIN_TOKENS, "16", 16),
        (SP_MIN_TOKENS, "1_000", 1000),
        (SP_MIN_TOKENS, "", None),
        (VERIFY_MEMORY, "true", True),
        (VERIFY_MEMORY, "on", True),
        (VERIFY_MEMORY, "0", False),
        (PASSES, "none", {"": False}),
        (PASSES, "none,+in_place", {"": False, "in_place": True}),
        (PASSES, "-sequence-parallel , in_place,", {"sequence_parallel": False, "in_place": True}),
        (RANGES, "norm-fp8 = 9 - , in_place=1-64,", {"norm_fp8": (9, None), "in_place": (1, 64)}),
    ],
)
def test_parsing_ignores_case_and_whitespace(monkeypatch, setting, text, expected):
    choose = random.Random(text)
    for _ in range(20):
        typed = "".join(choose.choice([letter, letter.upper()]) for letter in text)
        before, after = choose.choices(["", " ", "\t", "\n", "\r\n"], k=2)
        monkeypatch.setenv(setting.name, before + typed + after)
        assert setting.get() == expected


@pytest.mark.parametrize(
    ("setting", "text", "cause"),
    [
        (SP_MIN_TOKENS, "0", "at least 1"),
        (SP_MIN_TOKENS, "-3", "at least 1"),
        (SP_MIN_TOKENS, "1.5", "not an integer"),
        (SP_MIN_TOKENS, "[red]many", "not an integer"),
        (VERIFY_MEMORY, "maybe", "not a boolean"),
        (settings.INDUCTOR["score_fusion_memory_threshold"], "0", "at least 1"),
        (REPORT, "no/such/directory/report.jsonl", "does not exist"),
        (RANGES, "in_place", "not a name and a range"),
        (RANGES, "in_place=9-3", "end no lower"),
        (REPORT, ".", "not a file"),
    ],
)
def test_invalid_value_error_lists_allowed_values(monkeypatch, setting, text, cause):
    monkeypatch.setenv(setting.name, text)

    with pytest.raises(SettingError) as raised:
        settings.validate()

    for part in (setting.name, text, cause, setting.allowed):
        assert part in str(raised.value)


@pytest.mark.parametrize("name", ["VLLM_WEFT_SP_MIN_TOKEN", "vllm_weft_sp_min_tokens"])
def test_unknown_name_suggests_the_closest_setting(monkeypatch, name):
    monkeypatch.setenv(name, "1")

    with pytest.raises(SettingError, match=f"{name} is not .* is VLLM_WEFT_SP_MIN_TOKENS"):
        settings.validate()


def test_the_docs_list_every_setting_as_the_code_has_it():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    rows = [line for line in page.splitlines() if line.startswith(f"| `{settings.PREFIX}")]

    assert sorted(rows) == sorted(
        f"| `{setting.name}` | {setting.allowed} | {setting.default_text} | {setting.meaning} |"
        for setting in settings.ALL.values()
    )


SERVICE_LINKS = {
    "SERVICE_HOST": "127.0.0.1",
    "SERVICE_PORT": "8000",
    "SERVICE_PORT_HTTP_METRICS": "8000",
    "PORT": "tcp://127.0.0.1:8000",
    "PORT_8000_TCP": "tcp://127.0.0.1:8000",
    "PORT_8000_TCP_PROTO": "tcp",
    "PORT_8000_TCP_PORT": "8000",
    "PORT_53_UDP_ADDR": "127.0.0.1",
}


@pytest.mark.parametrize("prefix", ["VLLM_WEFT_", "VLLM_WEFT_CANARY_2_"])
@pytest.mark.parametrize("typo", ["VLLM_WEFT_RE_PORT", "VLLM_WEFT_PASS"])
def test_kubernetes_service_links_are_ignored_and_typos_are_not(monkeypatch, prefix, typo):
    for suffix, value in SERVICE_LINKS.items():
        monkeypatch.setenv(prefix + suffix, value)
    settings.validate()

    monkeypatch.setenv(typo, "none")
    with pytest.raises(SettingError, match=f"{typo} is not a setting"):
        settings.validate()


def test_service_links_pass_vllms_check_and_stay_out_of_its_cache_key(monkeypatch):
    monkeypatch.setattr(os, "environ", {"VLLM_WEFT_SERVICE_HOST": "127.0.0.1"})
    platform = Platform()
    environment.allow_service_links(platform)

    platform.validate_environ(True)

    assert "VLLM_WEFT_SERVICE_HOST" not in envs.environment_variables
    os.environ["VLLM_UNKNOWN"] = "1"
    with pytest.raises(ValueError, match="VLLM_UNKNOWN"):
        platform.validate_environ(True)


@pytest.mark.parametrize(("text", "expected"), [("4", 4 << 30), (" 2\n", 2 << 30), (" ", None)])
def test_kv_cache_space_is_in_gibibytes(monkeypatch, text, expected):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", text)

    assert settings.get_cpu_kv_cache_bytes() == expected


@pytest.mark.parametrize("text", ["0.5", "4G", "-1", "1__0"])
def test_an_invalid_kv_cache_space_is_named(monkeypatch, text):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", text)

    with pytest.raises(SettingError, match=f"VLLM_CPU_KVCACHE_SPACE='{text}': not an integer"):
        settings.validate()
