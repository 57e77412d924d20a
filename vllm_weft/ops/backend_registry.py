"""Finds and loads backends: the packages under `backends/`, and those of extensions."""

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from vllm_weft import extensions
from vllm_weft.ops.implementation import Implementation

REFERENCE = "reference"
BUILT_IN = ("cpu", "triton", "ascend")
DEFAULT_FOR_DEVICE = {"cpu": "cpu", "cuda": "triton", "npu": "ascend"}
DISPATCH_KEYS = {"cpu": "CPU", "cuda": "CUDA", "npu": "PrivateUse1"}


def list_names() -> list[str]:
    """The built-in backends, then those of extensions."""
    found = list(BUILT_IN)
    for entry in extensions.get_entry_points(extensions.BACKENDS):
        if entry.name.lower() in ("auto", REFERENCE, *found):
            raise extensions.ExtensionError(entry, "has a name that is taken")
        found.append(entry.name.lower())
    return found


@functools.cache
def _load_package(backend: str) -> ModuleType:
    if backend in BUILT_IN:
        return importlib.import_module(f"{__package__}.backends.{backend}")
    entries = extensions.get_entry_points(extensions.BACKENDS)
    entry = next(entry for entry in entries if entry.name.lower() == backend)
    package = extensions.load(entry)
    if not isinstance(package, ModuleType) or not {"__path__", "unavailable"} <= set(vars(package)):
        raise extensions.ExtensionError(entry, "is not a package with a function `unavailable`")
    return package


def unavailable(backend: str, device_type: str) -> str | None:
    """Why `backend` cannot run on `device_type` here, or None if it can."""
    reason: str | None = _load_package(backend).unavailable(device_type)
    return reason


def load_kernels(backend: str, op_file: str) -> ModuleType | None:
    """The backend's module for an op file, or None if it has none."""
    name = f"{_load_package(backend).__name__}.{op_file}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def customize_implementations(
    device_type: str, op: Any, defaults: Sequence[Implementation]
) -> Sequence[Implementation]:
    """`defaults`, unless the device's default backend has `build_implementations(op, defaults)`."""
    backend = DEFAULT_FOR_DEVICE.get(device_type)
    build = getattr(_load_package(backend), "build_implementations", None) if backend else None
    return build(op, defaults) if build else defaults
