"""PyTorch's private names for registered ops and their nested results."""

from torch._C import Argument
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

__all__ = ["OpOverload", "get_schema_arguments", "tree_leaves"]


def get_schema_arguments(overload: OpOverload) -> list[Argument]:
    """Each has a `name`, a `type` and a `default_value`."""
    return overload._schema.arguments
