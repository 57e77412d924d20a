from importlib.metadata import EntryPoint

import pytest
from vllm import platforms, plugins, version

from vllm_weft import plugin
from vllm_weft.plugin import detection

WEFT_ENTRY_POINT = EntryPoint("weft", "vllm_weft.plugin:platform", plugins.PLATFORM_PLUGINS_GROUP)
CUDA, ROCM = "vllm.platforms.cuda.CudaPlatform", "vllm.platforms.rocm.RocmPlatform"


def active():
    return "other.Platform"


def inactive():
    return None


def broken():
    raise RuntimeError("no driver")


def reentrant():
    """Probes this plugin while this plugin probes it."""
    return None if plugin.platform() else "other.Platform"


@pytest.fixture
def resolve_platform(monkeypatch):
    """Returns the platform that vLLM resolves, given what it finds and what is installed."""

    def resolve(builtin=None, other=None):
        others = (
            [EntryPoint("other", f"{__name__}:{other}", WEFT_ENTRY_POINT.group)] if other else []
        )
        monkeypatch.setattr(
            "importlib.metadata.entry_points", lambda group: [WEFT_ENTRY_POINT, *others]
        )
        monkeypatch.setattr(platforms, "builtin_platform_plugins", {"builtin": lambda: builtin})
        detection._detect.cache_clear()
        return platforms.resolve_current_platform_cls_qualname()

    yield resolve
    detection._detect.cache_clear()


@pytest.mark.parametrize("other", [None, "inactive", "broken", "missing"])
def test_cuda_and_cpu_platforms_are_claimed(resolve_platform, other):
    assert resolve_platform(CUDA, other) == detection.PLATFORMS["cuda"]
    assert resolve_platform(None, other) == detection.PLATFORMS["cpu"]


@pytest.mark.parametrize("other", ["active", "reentrant"])
def test_another_active_plugin_takes_precedence(resolve_platform, other):
    assert resolve_platform(CUDA, other) == "other.Platform"
    assert "'other' is active" in detection.detect().reason


@pytest.mark.parametrize(("other", "expected"), [(None, CUDA), ("active", "other.Platform")])
def test_disable_setting_affects_only_this_plugin(resolve_platform, monkeypatch, other, expected):
    monkeypatch.setenv("VLLM_WEFT_DISABLE", "1")

    assert resolve_platform(CUDA, other) == expected


def test_other_hardware_is_not_claimed(resolve_platform):
    assert resolve_platform(ROCM) == ROCM
    assert "RocmPlatform" in detection.detect().reason


@pytest.mark.parametrize("builtin", [CUDA, None])
def test_unsupported_vllm_version_disables_the_plugin_and_logs_once(
    resolve_platform, monkeypatch, builtin
):
    warnings = []
    monkeypatch.setattr(plugin.logger, "warning", lambda text, *args: warnings.append(text % args))
    plugin._log_disabled_reason.cache_clear()
    monkeypatch.setattr(version, "__version_tuple__", (0, 99, 0))
    monkeypatch.setattr(version, "__version__", "0.99.0")

    for _ in range(2):
        assert resolve_platform(builtin) == (
            builtin or "vllm.platforms.interface.UnspecifiedPlatform"
        )

    (warning,) = warnings
    assert all(part in warning for part in ("vllm-weft is off", "0.36", "this is 0.99.0"))
