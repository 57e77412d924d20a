"""The ops of vLLM's CPU build that its activation layers look up as they are constructed."""

from torch import Tensor
from torch.nn import functional

from vllm_weft.compat.vllm_ops import define_cpu_op


def gelu_new(out: Tensor, x: Tensor) -> None:
    out.copy_(functional.gelu(x, approximate="tanh"))


def gelu_fast(out: Tensor, x: Tensor) -> None:
    gelu_new(out, x)


def gelu_quick(out: Tensor, x: Tensor) -> None:
    out.copy_(x * (1.702 * x).sigmoid())


def register_ops() -> None:
    for function in (gelu_new, gelu_fast, gelu_quick):
        define_cpu_op(function, mutates_args=["out"])
