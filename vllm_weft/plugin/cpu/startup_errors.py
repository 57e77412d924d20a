"""Names the cause of errors that vLLM raises while it loads, compiles and warms up a model."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm import envs

from vllm_weft.selection.cpu_support import raise_unsupported


def _list_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__


def _is_cache_error(error: BaseException) -> bool:
    if not isinstance(error, OSError) or not isinstance(error.filename, str):
        return False
    path, root = Path(error.filename), Path(envs.VLLM_CACHE_ROOT)
    return path.is_relative_to(root) or root.is_relative_to(path)


@contextlib.contextmanager
def explain_startup_errors(model_config: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for cause in _list_causes(error):
            if _is_cache_error(cause):
                raise ValueError(
                    f"vLLM cannot write its compile cache: {cause}. Set VLLM_CACHE_ROOT to a "
                    "writable directory, or pass --enforce-eager."
                ) from error
            if match := re.search(r"'(_\w*C)' object has no attribute '(\w+)'", str(cause)):
                raise_unsupported(
                    f"{model_config.architecture}, which needs vLLM's native kernel "
                    f"torch.ops.{match[1]}.{match[2]}"
                )
        raise
