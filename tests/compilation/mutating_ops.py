"""In-place ops with each kind of schema. No pass has a special case for them."""

import torch
from torch import Tensor


@torch.library.custom_op("weft_test::mix_", mutates_args=("a", "b"))
def mix_(a: Tensor, b: Tensor, scale: float = 2.0) -> None:
    a.mul_(scale).add_(b.sum())
    b.sub_(a.mean())


@torch.library.custom_op("weft_test::accumulate_", mutates_args=("x",))
def accumulate_(x: Tensor, other: Tensor, *, alpha: float = 1.0) -> Tensor:
    x.mul_(0.5)
    x.add_(other.mean(), alpha=alpha)
    return x.sum(-1)


@torch.library.custom_op("weft_test::halve_", mutates_args=("xs", "optional"))
def halve_(xs: list[Tensor], optional: Tensor | None) -> tuple[Tensor, Tensor]:
    for x in (*xs, *[optional] * (optional is not None)):
        x.mul_(0.5)
    return xs[0].sum(), xs[-1].sum()


accumulate_.register_fake(lambda x, other, *, alpha=1.0: x.new_empty(x.shape[:-1]))
halve_.register_fake(lambda xs, optional: (xs[0].new_empty(()), xs[0].new_empty(())))
