"""Importing this package registers every op in `torch.ops.weft`. It imports no backend."""

import importlib
import pkgutil

from vllm_weft.ops.registry import OPS

for _module in pkgutil.iter_modules(__path__):
    if not _module.ispkg:
        importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["OPS"]
