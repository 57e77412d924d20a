"""A feature's token range or disabled reason, and the settings that restrict it."""

import sys
from collections.abc import Callable

from vllm_weft import settings
from vllm_weft.report.records import Tokens

# The token counts for which a feature runs, or the reason that it is disabled.
Selection = Tokens | str


def is_forced(name: str) -> bool:
    """Whether VLLM_WEFT_PASSES enables the feature by name."""
    return settings.PASSES.get().get(name, False)


def apply_settings(name: str, select_default: Callable[[], Selection]) -> Selection:
    """Restrict a feature's default by VLLM_WEFT_PASSES and VLLM_WEFT_RANGES."""
    choices = settings.PASSES.get()
    if not choices.get(name, choices.get("", True)):
        return f"turned off by {settings.PASSES.name}"
    requested = Tokens(*settings.RANGES.get().get(name, ()))
    return restrict_range(select_default(), requested, settings.RANGES.name)


def disable_range(selection: Selection, reason: str | None) -> Selection:
    """A feature's own reason comes first, since removing `reason` would not enable it."""
    return selection if isinstance(selection, str) else reason or selection


def restrict_range(selection: Selection, limit: Tokens, source: str) -> Selection:
    """Intersect `selection` with `limit`. The reason for an empty result names its `source`."""
    if isinstance(selection, str):
        return selection
    return selection.shared_with(limit) or (
        f"it runs for {selection} tokens, which {source} leaves out"
    )


def to_range(selection: Selection) -> range:
    """For a membership test on each step."""
    if isinstance(selection, str):
        return range(0)
    return range(selection.start, selection.end + 1 if selection.end else sys.maxsize)
