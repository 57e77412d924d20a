"""One way to run an op."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Implementation(NamedTuple):
    """Both functions take all of the op's arguments, after the op's own `check`.

    `supports_args` narrows what `check` accepts; None adds no condition.
    """

    name: str
    run: Callable[..., Any]
    supports_args: Callable[..., bool] | None = None
