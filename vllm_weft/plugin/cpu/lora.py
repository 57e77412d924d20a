"""LoRA as one matmul for each request. vLLM's CPU code copies an adapter for each token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class WeftPunicaWrapper(PunicaWrapperCPU):
    # The consecutive tokens that share an adapter, and its index. Tokens with none are left out.
    _segments: Sequence[tuple[slice, int]] = ()

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        indices, counts = self.token_lora_indices.unique_consecutive(return_counts=True)
        segments = zip(indices.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True)
        self._segments = [(slice(end - n, end), index) for index, n, end in segments if index >= 0]

    def add_shrink(
        self,
        y: Sequence[Tensor],
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        scale: float,
        **_: Any,
    ) -> None:
        """`y[i] += scale * x @ lora_a_stacked[i].T`, where a stack is `[adapter, 1, rank, in]`."""
        x = x.view(-1, x.shape[-1])
        for rows, index in self._segments:
            for out, lora_a in zip(y, lora_a_stacked, strict=True):
                out = out.view(-1, out.shape[-1])[rows]
                out.addmm_(x[rows].to(out.dtype), lora_a[index, 0].to(out.dtype).T, alpha=scale)

    def add_expand(
        self,
        y: Tensor,
        x: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **_: Any,
    ) -> None:
        """Add `x[i] @ lora_b_stacked[i].T` to each of `output_slices` of the columns of `y`."""
        y = y.view(-1, y.shape[-1])
        for rows, index in self._segments:
            offset = offset_start
            for shrunk, lora_b, size in zip(x, lora_b_stacked, output_slices, strict=True):
                out = y[rows, offset : offset + size]
                delta = shrunk[rows] @ lora_b[index, 0].to(shrunk.dtype).T
                out.add_(delta) if add_inputs else out.copy_(delta)
                offset += size
