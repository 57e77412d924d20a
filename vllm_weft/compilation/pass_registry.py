"""Finds the passes under `passes/` and in extensions, and validates their names in settings."""

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterable
from typing import NamedTuple

from vllm_weft import extensions, settings
from vllm_weft.compilation import passes
from vllm_weft.compilation.base import Pass, Stage
from vllm_weft.selection.feature import Kind
from vllm_weft.selection.features import FEATURES, list_features


class PassInfo(NamedTuple):
    """A name that settings and the report accept: a graph pass, or a layer kernel (no stage)."""

    name: str
    stage: Stage | None = None
    is_timed: bool = True


def _is_pass(member: object) -> bool:
    is_subclass = inspect.isclass(member) and issubclass(member, Pass)
    return is_subclass and hasattr(member, "name") and hasattr(member, "stage")


@functools.cache
def load_pass_classes() -> tuple[type[Pass], ...]:
    classes = [
        member
        for info in pkgutil.iter_modules(passes.__path__, f"{passes.__name__}.")
        for _, member in inspect.getmembers(importlib.import_module(info.name), _is_pass)
        if member.__module__ == info.name
    ]
    for entry in extensions.get_entry_points(extensions.PASSES):
        if not _is_pass(added := extensions.load(entry)):
            raise extensions.ExtensionError(entry, "is not a Pass with a name and a stage")
        if added.name in ("none", *FEATURES, *(info.name for info in describe_passes(classes))):
            raise extensions.ExtensionError(entry, f"has the name {added.name!r}, which is taken")
        if not re.fullmatch("[a-z0-9_]+", added.name):
            raise extensions.ExtensionError(entry, "needs a name of a-z, 0-9 and _ alone")
        classes.append(added)
    return tuple(classes)


def describe_passes(classes: Iterable[type[Pass]]) -> list[PassInfo]:
    """The layer kernels, followed by `classes`."""
    graph_passes = (PassInfo(cls.name, cls.stage, cls.is_timed) for cls in classes)
    return [*(PassInfo(feature.name) for feature in list_features(Kind.LAYER)), *graph_passes]


def get_known_passes() -> list[PassInfo]:
    return describe_passes(load_pass_classes())


def validate_pass_choices(infos: Iterable[PassInfo]) -> None:
    """Raise if a setting names an unknown pass, or gives a range to a WHOLE_GRAPH pass."""
    stages = {info.name: info.stage for info in infos}
    for name in settings.PASSES.get().keys() - {"", *stages}:
        raise settings.PASSES.error(f"{name!r} is not one of {', '.join(sorted(stages))}")
    for name in settings.RANGES.get():
        if name not in stages:
            raise settings.RANGES.error(f"{name!r} is not one of {', '.join(sorted(stages))}")
        if stages[name] == Stage.WHOLE_GRAPH:
            raise settings.RANGES.error(f"{name} runs for every token count, or for none")
