"""Patches to vLLM's table of environment variables, which Ray copies and its caches hash."""

from collections.abc import Callable, Iterable
from typing import Any

from vllm import envs


def declare_variable(name: str, get_value: Callable[[], Any] = lambda: None) -> None:
    """The name and the result of `get_value` enter vLLM's compile cache key."""
    envs.environment_variables[name] = get_value


def patch_validate_environ(platform: Any, get_exempt_names: Callable[[], Iterable[str]]) -> None:
    """Exempt variables from vLLM's check for unknown names.

    They are in the table only during the check, since the table's names are in the cache key.
    """

    def validate_environ(hard_fail: bool) -> None:
        names = set(get_exempt_names()) - envs.environment_variables.keys()
        for name in names:
            declare_variable(name)
        try:
            type(platform).validate_environ(hard_fail)
        finally:
            for name in names:
                del envs.environment_variables[name]

    platform.validate_environ = validate_environ
