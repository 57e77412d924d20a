"""What passes may ask of a layer."""

from typing import Protocol, runtime_checkable

from torch import Tensor

from vllm_weft.selection.ranges import Selection


@runtime_checkable
class SupportsFusedNorm(Protocol):
    """An MoE layer that `weft.layer_moe_norm` can call."""

    # The token counts for which `forward_with_norm` fuses the sum and the norm.
    fused_norm_selection: Selection

    def forward_with_norm(
        self, x: Tensor, logits: Tensor, residual: Tensor, gamma: Tensor | None, epsilon: float
    ) -> list[Tensor]:
        """The layer and the add-norm after it. Returns the norm's output and the new residual."""
