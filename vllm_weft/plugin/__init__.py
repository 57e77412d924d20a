"""The two entry points that vLLM calls in every process. Importing this imports no backend."""

import functools
import importlib

from vllm_weft.log import log_errors, logger
from vllm_weft.plugin.detection import HOST_PLATFORM_EXTENSIONS, PLATFORMS, detect, is_disabled


def platform() -> str | None:
    """The platform class for this machine, or None if the plugin claims no platform."""
    detection = detect()
    # With no accelerator vLLM fails before it calls `register`, so the reason is logged here.
    if detection.fix:
        _log_disabled_reason(detection.reason, detection.fix)
    return PLATFORMS.get(detection.platform or "")


@functools.cache
def _log_disabled_reason(reason: str, fix: str | None) -> None:
    logger.warning("vllm-weft is off and changes nothing: %s.%s", reason, f" {fix}" if fix else "")


@functools.cache
def register() -> None:
    """Register the ops, settings and layers, if the plugin extends the active platform."""
    from vllm.platforms import current_platform

    from vllm_weft.plugin import engine_status, environment
    from vllm_weft.plugin.common import WeftPlatform

    environment.declare_settings()
    detection = detect()
    if module_name := HOST_PLATFORM_EXTENSIONS.get(detection.platform or ""):
        importlib.import_module(module_name).extend_platform(current_platform)
    if is_disabled() or not isinstance(current_platform, WeftPlatform):
        reason = "vLLM chose another platform" if detection.platform else detection.reason
        _log_disabled_reason(reason, detection.fix)
        return
    environment.allow_service_links(current_platform)
    environment.extend_cache_key()
    importlib.import_module("vllm_weft.ops")
    current_platform.register_layers()
    importlib.import_module("vllm_weft.plugin.worker_setup").install_hook()
    with log_errors("set up its status and error reporting"):
        environment.unwrap_config_errors(current_platform)
        engine_status.register_utilities()
