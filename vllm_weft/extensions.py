"""Backends and passes that other packages add by entry point."""

import functools
import importlib.metadata
from typing import Any

BACKENDS, PASSES = "vllm_weft.backends", "vllm_weft.passes"


class ExtensionError(ValueError):
    """An installed package's entry point cannot be used."""

    FIX = "Repair or uninstall that package."

    def __init__(self, entry: importlib.metadata.EntryPoint, cause: str) -> None:
        package = entry.dist.name if entry.dist else "?"
        self.cause = f"{entry.name!r} in {entry.group}, from {package}, {cause}"
        super().__init__(f"{self.cause}. {self.FIX}")


@functools.cache
def get_entry_points(group: str) -> list[importlib.metadata.EntryPoint]:
    return sorted(importlib.metadata.entry_points(group=group), key=lambda entry: entry.name)


def load(entry: importlib.metadata.EntryPoint) -> Any:
    try:
        return entry.load()
    except Exception as error:
        raise ExtensionError(entry, f"does not load ({type(error).__name__}: {error})") from error
