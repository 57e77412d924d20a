"""Triton's undocumented runtime: its installed backends, and a compiled kernel's launcher."""

import copy
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import triton


def has_backend(name: str) -> bool:
    return name in triton.backends.backends


def has_block_batching() -> bool:
    """Whether this is a triton-ascend that takes the option `block_batching_factor`."""
    return has_backend("ascend") and bool(find_spec("triton.backends.ascend.block_batching"))


def load_launcher(compiled: Any) -> tuple[Callable[..., None], list[Any]]:
    """Load a `CompiledKernel`, for `launcher(*grid, stream, *metadata, *kernel_arguments)`.

    Returns `launcher` and `metadata`. Unlike `compiled[grid]`, this calls no profiler hooks.
    """
    launcher = compiled.run  # This loads the kernel, which sets `function`.
    return launcher, [compiled.function, compiled.packed_metadata, None, None, None]


def copy_without_pdl(launcher: Any) -> Callable[..., None]:
    """PDL is an attribute of the launch, so the same code runs without it and nothing compiles."""
    launcher = copy.copy(launcher)
    launcher.launch_pdl = False
    return launcher
