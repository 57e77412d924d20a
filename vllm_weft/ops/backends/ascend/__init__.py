"""Ascend NPUs: torch-npu's ops where they support the call, or else the retiled Triton kernels."""

import importlib.util

import torch

from vllm_weft.ops.backends.ascend.implementations import build_implementations

__all__ = ["build_implementations", "unavailable"]


def unavailable(device_type: str) -> str | None:
    if device_type != "npu" or not hasattr(torch, "npu"):
        return f"Ascend's kernels need npu tensors and torch-npu, and these are on {device_type}"
    if importlib.util.find_spec("triton"):
        from vllm_weft.compat.triton_runtime import has_backend

        if has_backend("ascend"):
            return None
    return "the triton package here is not triton-ascend"
