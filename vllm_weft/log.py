"""The package's logger: a child of vLLM's, so that it shares its handler, format and level."""

import contextlib
import logging
from collections.abc import Iterator

logger = logging.getLogger("vllm.weft")


@contextlib.contextmanager
def log_errors(action: str) -> Iterator[None]:
    """Log an error instead of raising it: monitoring must not stop an engine."""
    try:
        yield
    except Exception:
        logger.warning("vllm-weft failed to %s. Serving is not affected.", action, exc_info=True)
