"""Matches a function in an ATen graph, as the installed Inductor decomposes it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from vllm_weft.compat.fx_tracing import trace_decomposed

CAST = torch.ops.prims.convert_element_type.default


def _skip_casts(node: Any) -> Any:
    """Look through casts to floats of 16 bits or more, which Inductor drops as it fuses."""
    while getattr(node, "target", None) is CAST and node.args[1].is_floating_point:
        if node.args[1].itemsize == 1:
            break
        node = node.args[0]
    return node


def _matches_pattern(pattern: Any, node: Any, inputs: set[Any]) -> bool:
    pattern, node = _skip_casts(pattern), _skip_casts(node)
    if not isinstance(pattern, fx.Node):
        return bool(pattern == node)
    if pattern.op == "placeholder":
        inputs.add(node)
        return True
    return (
        getattr(node, "target", None) is pattern.target
        and (len(node.args), node.kwargs) == (len(pattern.args), pattern.kwargs)
        and all(
            _matches_pattern(*pair, inputs) for pair in zip(pattern.args, node.args, strict=True)
        )
    )


@functools.cache
def _trace_pattern(function: Callable[[Tensor], Tensor]) -> Any:
    return trace_decomposed(function).output_node().args[0]


def match_function_input(function: Callable[[Tensor], Tensor], node: Any) -> Any:
    """The node `x` for which `node` is `function(x)`, or None."""
    inputs: set[Any] = set()
    return (
        inputs.pop()
        if _matches_pattern(_trace_pattern(function), node, inputs) and len(inputs) == 1
        else None
    )
