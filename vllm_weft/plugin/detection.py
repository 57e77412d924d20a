"""Decides which platform, if any, the plugin claims on this machine."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from vllm_weft import settings

PLATFORMS = {
    "cpu": "vllm_weft.plugin.cpu.platform.WeftCpuPlatform",
    "cpu build": "vllm_weft.plugin.cpu.platform.WeftCpuBuildPlatform",
    "cuda": "vllm_weft.plugin.cuda.platform.WeftCudaPlatform",
}
# Beside vllm-ascend the plugin works, and claims no platform.
ASCEND = "ascend"
# The module whose `extend_platform` adds the hooks to another plugin's platform object.
HOST_PLATFORM_EXTENSIONS = {ASCEND: "vllm_weft.plugin.ascend.platform"}
ASCEND_PLATFORM = "vllm_ascend.platform.NPUPlatform"
PLUGIN_GROUPS = "vllm.platform_plugins", "vllm.general_plugins"
SUPPORTED_VLLM = ((0, 35), (0, 36))
# The built-in platforms that the plugin extends.
_EXTENDED = {"vllm.platforms.cpu.CpuPlatform": "cpu", "vllm.platforms.cuda.CudaPlatform": "cuda"}
_CANN_FIX = "On an Ascend machine, source CANN's set_env.sh; on any other, uninstall torch-npu."

_is_probing = ContextVar("is_probing", default=False)


class Detection(NamedTuple):
    platform: str | None
    reason: str
    # How to enable the plugin, if it is disabled.
    fix: str | None = None


def is_disabled() -> bool:
    """An invalid value counts as false, so that start-up reaches `settings.validate`."""
    with contextlib.suppress(settings.SettingError):
        return settings.DISABLE.get()
    return False


def detect() -> Detection:
    """The platform that the plugin works on, or None, and why."""
    if is_disabled():
        name = settings.DISABLE.name
        return Detection(None, f"{name} is set", f"Unset {name} to turn it on.")
    if "weft" not in (allowed := os.environ.get("VLLM_PLUGINS", "weft")).split(","):
        reason = f"VLLM_PLUGINS={allowed!r} does not list weft"
        return Detection(None, reason, "Add weft to VLLM_PLUGINS, or unset it.")
    # Another plugin may call this while it is being probed. Yielding avoids two active plugins.
    if _is_probing.get():
        return Detection(None, "another platform plugin is deciding")
    token = _is_probing.set(True)
    try:
        return _detect()
    finally:
        _is_probing.reset(token)


@functools.cache
def _detect() -> Detection:
    # First, since torch loads torch-npu as it is imported, and vLLM imports torch.
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1" and (
        cann_reason := _get_missing_cann_reason()
    ):
        return Detection(None, cann_reason, _CANN_FIX)

    from vllm import version

    if version.__version_tuple__[:2] not in SUPPORTED_VLLM:
        supported = " or ".join(f"{major}.{minor}" for major, minor in SUPPORTED_VLLM)
        reason = f"it supports vLLM {supported}, and this is {version.__version__}"
        return Detection(None, reason, f"Install vLLM {supported}.")

    from vllm import envs, platforms, plugins

    if envs.VLLM_TARGET_DEVICE == "cpu":
        reason = "VLLM_TARGET_DEVICE=cpu makes vLLM skip platform plugins"
        return Detection(None, reason, "Unset VLLM_TARGET_DEVICE.")
    for plugin in importlib.metadata.entry_points(group=plugins.PLATFORM_PLUGINS_GROUP):
        allowed = envs.VLLM_PLUGINS is None or plugin.name in envs.VLLM_PLUGINS
        claimed = (
            allowed and plugin.module != __package__ and _call_or_none(_call_or_none(plugin.load))
        )
        if claimed == ASCEND_PLATFORM:
            if cann_reason := _get_missing_cann_reason():
                return Detection(None, cann_reason, _CANN_FIX)
            return Detection(ASCEND, "vllm-ascend is the platform")
        if claimed:
            fix = f"Uninstall {plugin.name!r} or leave it out of VLLM_PLUGINS, if it is not needed."
            return Detection(None, f"the platform plugin {plugin.name!r} is active", fix)

    found = set(filter(None, map(_call_or_none, platforms.builtin_platform_plugins.values())))
    if not found:
        return Detection("cpu", "vLLM found no accelerator")
    names = " and ".join(sorted(name.rpartition(".")[2] for name in found))
    if len(found) > 1 or not found <= _EXTENDED.keys():
        return Detection(None, f"it has no backend for {names}", "Use vLLM without vllm-weft here.")
    platform = _EXTENDED[found.pop()]
    if platform == "cpu" and platforms.vllm_version_matches_substr("cpu"):
        return Detection("cpu build", "vLLM was built for CPU")
    return Detection(platform, f"vLLM found {names}")


def _get_missing_cann_reason() -> str | None:
    """Why an installed torch-npu cannot load, found without importing it or torch."""
    if not importlib.util.find_spec("torch_npu"):
        return None
    try:
        ctypes.CDLL("libascendcl.so", os.RTLD_LAZY)
    except OSError as error:
        return f"torch-npu is installed, but CANN does not load ({error})"
    return None


def _call_or_none(probe: Callable[[], Any] | None) -> Any:
    """As in vLLM, a plugin that raises while it is loaded or called is not active."""
    with contextlib.suppress(Exception):
        return probe() if probe else None
    return None
