"""Serves the three ops of `vllm_weft/ops/rms_norm.py`, whose docstring gives this contract."""

from torch import Tensor


def rms_norm(
    y: Tensor,
    rstd: Tensor | None,
    total: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
) -> None:
    """The arguments have been checked, and the outputs allocated. A real kernel would go here."""
    rows = x.float() if residual is None else x.float() + residual
    scale = (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    result = rows * scale * (1 if gamma is None else gamma) + (0 if beta is None else beta)
    for output, computed in ((total, rows), (rstd, scale), (y, result)):
        if output is not None:
            output.copy_(computed)
