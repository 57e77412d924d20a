"""The private names of torch and vLLM that the benchmarks use."""

from torch import Tensor
from torch._dynamo import mark_dynamic
from vllm import _custom_ops as vllm_ops

__all__ = ["get_view_base", "mark_dynamic", "vllm_ops"]


def get_view_base(view: Tensor) -> Tensor:
    base = view._base
    if base is None:
        raise ValueError(f"view with shape={tuple(view.shape)} has no base tensor")
    return base
