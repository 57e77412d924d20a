"""What passes and the report may ask of a layer."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from torch import Tensor

from vllm_weft.selection.ranges import Selection


@runtime_checkable
class SelectsKernels(Protocol):
    """A layer or attention implementation that launches kernels of the plan."""

    # For each of its features, the token counts for which this layer launches it, or why it never
    # does. The layer's dispatch and the report both read this.
    kernel_selections: Mapping[str, Selection]


@runtime_checkable
class SupportsFusedNorm(Protocol):
    """An MoE layer that `weft.layer_moe_norm` can call."""

    prefill_range: range

    def select_fused_norm(self) -> Selection:
        """The token counts for which `forward_with_norm` fuses the sum and the norm."""

    def forward_with_norm(
        self, x: Tensor, logits: Tensor, residual: Tensor, gamma: Tensor | None, epsilon: float
    ) -> list[Tensor]:
        """The layer and the add-norm after it. Returns the norm's output and the new residual."""


class PrologueCompatible:
    """As a direct base, marks an attention implementation that `attention_prologue` supports.

    Its cache is `[num_blocks, num_kv_heads, block_size, 2 * head_size]`, and a decoder reads keys
    and values only there.
    """
