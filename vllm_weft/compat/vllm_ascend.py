"""Patches to vllm-ascend, which exposes neither its config nor npugraph_ex's to other plugins."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

_INTERFACE = "vllm_ascend.compilation.compiler_interface"
_MANAGER = "vllm_ascend.compilation.graph_fusion_pass_manager:GraphFusionPassManager"
_HOOKS = ("post_grad_custom_pre_pass", "post_grad_custom_post_pass")

GraphHook = Callable[..., None]


def patch_platform_class(platform: Any, subclass: type) -> None:
    """Make vllm-ascend's platform object an instance of `subclass`, if that directly extends it."""
    if type(platform) in subclass.__bases__:
        platform.__class__ = subclass


def _resolve_or_none(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def get_missing_hook_reason(*, npugraph_ex: bool) -> str | None:
    """Why no pass can be attached in one of vllm-ascend's two compile modes, or None."""
    if not npugraph_ex:
        has_manager = _resolve_or_none(_MANAGER)
        return None if has_manager else "this vllm-ascend has no pass manager to extend"
    config = _resolve_or_none(_INTERFACE) and _resolve_or_none("npugraph_ex:CompilerConfig")
    if not (config and all(hasattr(config(), hook) for hook in _HOOKS)):
        return "this torch-npu's npugraph_ex has no hook for custom passes"
    if not _resolve_or_none(f"{_INTERFACE}:_configure_backend"):
        return "this vllm-ascend gives no access to npugraph_ex's hooks"
    return None


@functools.cache
def patch_npugraph_ex_hooks(pre_pass: GraphHook, post_pass: GraphHook) -> None:
    """Have `_configure_backend` also set npugraph_ex's two custom-pass hooks."""
    interface = pkgutil.resolve_name(_INTERFACE)
    configure = interface._configure_backend
    hooks = dict(zip(_HOOKS, (pre_pass, post_pass), strict=True))

    @functools.wraps(configure)
    def wrapper(config: Any, *args: Any, **kwargs: Any) -> None:
        configure(config, *args, **kwargs)
        for name, hook in hooks.items():
            setattr(config, name, _chain_hooks(getattr(config, name).value, hook))

    interface._configure_backend = wrapper


def _chain_hooks(existing: GraphHook | None, added: GraphHook) -> GraphHook:
    def run_hooks(*args: Any) -> None:
        if existing:
            existing(*args)
        added(*args)

    return run_hooks
