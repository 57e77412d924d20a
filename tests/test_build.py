"""Which CPU libraries setup.py builds, and which one the loader takes."""

import runpy
from pathlib import Path
from unittest import mock

import pytest

from vllm_weft.ops.backends import cpu

ROOT = Path(__file__).parents[1]


@pytest.fixture
def get_built_names(monkeypatch):
    def run_setup(choice, devices=()):
        monkeypatch.chdir(ROOT)
        monkeypatch.setenv("WEFT_CPU_BUILD", choice)
        with (
            mock.patch("setuptools.setup") as setup,
            mock.patch("os.path.exists", lambda path: path in devices),
            mock.patch("platform.machine", lambda: "x86_64"),
            mock.patch.object(Path, "read_text", lambda _: "flags : sse fma f16c avx2 avx512f"),
        ):
            runpy.run_path("setup.py")
        return [
            extension.name.rpartition("._")[2]
            for extension in setup.call_args.kwargs["ext_modules"]
        ]

    return run_setup


@pytest.mark.parametrize(
    ("choice", "devices", "expected"),
    [
        ("", [], ["avx2"]),
        ("", ["/dev/nvidiactl"], []),
        (" Native\n", ["/dev/nvidiactl"], ["avx2"]),
        ("all", [], ["default", "avx2", "avx512", "avx512_bf16"]),
        ("default, avx512", [], ["default", "avx512"]),
        ("none", [], []),
    ],
)
def test_build_selects_libraries(get_built_names, choice, devices, expected):
    assert get_built_names(choice, devices) == expected


def test_build_rejects_an_unknown_instruction_set(get_built_names):
    with pytest.raises(SystemExit, match="WEFT_CPU_BUILD='sse': expected auto"):
        get_built_names("sse")


def test_loader_takes_the_best_library_that_the_cpu_runs(monkeypatch):
    monkeypatch.setattr(cpu, "find_libraries", lambda: {"avx512_bf16": "a.so", "avx2": "b.so"})
    monkeypatch.setattr(cpu, "get_native_instruction_set", lambda: "avx512")
    assert cpu.get_instruction_set() == "avx2"

    monkeypatch.setattr(cpu, "get_native_instruction_set", lambda: "default")
    assert (
        "built for avx512_bf16, avx2, and this CPU runs default" in cpu._load_library.__wrapped__()
    )
