"""Makes the tensors from which each op builds its sample inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Inputs:
    """Random tensors of one token count, dtype and device."""

    num_tokens: int
    dtype: torch.dtype
    device: str

    def randn(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device).normal_(0, scale)

    def randn_per_token(self, *shape: int) -> Tensor:
        """Of shape `[num_tokens, *shape]`."""
        return self.randn(self.num_tokens, *shape)

    def norm_weight(self, size: int, dtype: torch.dtype | None = None) -> Tensor:
        """A norm's weight, with values near one."""
        return self.randn(size, scale=0.2, dtype=dtype) + 1

    def randint(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, device=self.device)


Sample = Callable[[Inputs], tuple[Any, ...]]
