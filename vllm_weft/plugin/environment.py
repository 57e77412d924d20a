"""Declares the settings to vLLM, and keeps their errors readable."""

from typing import Any

from vllm_weft import settings
from vllm_weft.compat.vllm_engine import patch_create_engine_config
from vllm_weft.compat.vllm_environment import declare_variable, patch_validate_environ
from vllm_weft.compilation.fingerprint import compute_fingerprint
from vllm_weft.extensions import ExtensionError


def declare_settings() -> None:
    """Declare the names only. Their values enter vLLM's cache key through the fingerprint."""
    for name in settings.ALL:
        declare_variable(name)


def allow_service_links(platform: Any) -> None:
    """Exempt Kubernetes' variables from vLLM's check for unknown names."""
    if settings.get_service_links():
        patch_validate_environ(platform, settings.get_service_links)


def extend_cache_key() -> None:
    declare_variable("VLLM_WEFT_FINGERPRINT", compute_fingerprint)


def unwrap_config_errors(platform: Any) -> None:
    """On a CPU this includes the features that the platform or vLLM's runner rejects."""
    own_errors = settings.SettingError, ExtensionError
    patch_create_engine_config((ValueError,) if platform.is_cpu() else own_errors)
