"""Turns each of vLLM's quantized GPU matmuls into one node that runs on any number of rows.

Such a matmul is several nodes that depend on the token count: buffers, a quantizing kernel, scales
in a column-major layout, and a `size_m`. The planner sees one node in their place, and each of its
chunks is expanded again with its own row count.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from vllm_weft.compat.fx_functionalization import auto_functionalized
from vllm_weft.compilation import graphs
from vllm_weft.compilation.graphs import get_fake_value, get_wrapped_op_name
from vllm_weft.compilation.sharding import token_ops
from vllm_weft.compilation.sharding.flow import is_gatherable

# In each, row t of the result depends on row t of the activations and of their scales alone.
MATMULS = {
    "_C::cutlass_scaled_mm",
    "_C::cutlass_scaled_mm_azp",
    "_C::machete_mm",
    "vllm::dynamic_flashinfer_deepgemm_blockscale_gemm",
    "vllm::fp8_gemm_nt_op",
    "vllm::marlin_gemm",
    "vllm::w8a8_triton_block_scaled_mm_func",
}
QUANTIZERS = {
    "_C::dynamic_per_token_scaled_fp8_quant",
    "_C::dynamic_scaled_int8_quant",
    "_C::per_token_group_fp8_quant",
    "_C::static_scaled_fp8_quant",
    "_C::static_scaled_int8_quant",
}
_ALLOCATIONS = {"aten::empty", "aten::empty_strided", "aten::empty_permuted"}
_LAYOUT_OPS = {"aten::permute", "aten::clone"}


class _UnknownNodeError(Exception):
    """A node that depends on the token count in a way that is not known to be row by row."""


class QuantizedMatmul:
    """A node's target. Its arguments are the per-token operands, and then the constants."""

    def __init__(self, result: fx.Node) -> None:
        self.__name__ = "quantized_matmul"
        self._num_rows = get_fake_value(result).shape[0]
        self.operands: list[fx.Node] = []
        self.constants: list[fx.Node] = []
        self._row_counts: list[fx.Node] = []
        # The nodes that it replaces, each with its target and arguments. The last is the result.
        self.calls: dict[fx.Node, tuple[Any, Any, Any]] = {}
        self._add_call(result)

    def _add_call(self, node: fx.Node) -> None:
        for source in node.all_input_nodes:
            if source not in (*self.calls, *self.operands, *self.constants, *self._row_counts):
                self._add_input(source, node)
        self.calls[node] = node.target, node.args, node.kwargs

    def _add_input(self, node: fx.Node, user: fx.Node) -> None:
        value, name = get_fake_value(node), get_wrapped_op_name(node)
        if user.target is operator.getitem:
            self._add_call(node)
        elif not has_free_symbols(value):
            self.constants.append(node)
        elif isinstance(value, SymInt):
            if token_ops.is_statically_equal(value, self._num_rows):
                self._row_counts.append(node)
            elif node.op == "call_function" and all(
                isinstance(x, SymInt) for x in get_fake_value(node.all_input_nodes)
            ):
                self._add_call(node)
            else:
                raise _UnknownNodeError
        elif name in _ALLOCATIONS or _get_source_name(node) in QUANTIZERS:
            self._add_call(node)
        elif self._has_contiguous_rows(value):
            self.operands.append(node)
        elif name in _LAYOUT_OPS:
            self._add_call(node)
        else:
            raise _UnknownNodeError

    def _has_contiguous_rows(self, x: Any) -> bool:
        return (
            token_ops.get_token_axis(x) == 0
            and token_ops.is_statically_equal(x.shape[0], self._num_rows)
            and is_gatherable(x)
        )

    def replay(self, args: Any, num_rows: Any, call: Callable[..., Any]) -> Any:
        """Run `call(target, *args, **kwargs)` for each node that it replaces."""
        values = dict(zip([*self.operands, *self.constants], args, strict=True))
        values |= dict.fromkeys(self._row_counts, num_rows)
        for node, (target, *arguments) in self.calls.items():
            call_args, call_kwargs = fx.map_arg(arguments, values.__getitem__)
            values[node] = call(target, *call_args, **call_kwargs)
        return values[node]

    def __call__(self, *args: Any) -> Any:
        return self.replay(args, args[0].shape[0], operator.call)


def _get_source_name(node: fx.Node) -> str:
    """The op that computed `node`, which may be a buffer that the op wrote."""
    source: Any = node.args[0] if node.target is operator.getitem else None
    is_written = source is not None and source.target is auto_functionalized
    return get_wrapped_op_name(source if is_written else node)


def collapse_matmuls(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        value = get_fake_value(node)
        if _get_source_name(node) not in MATMULS or not isinstance(value, Tensor):
            continue
        # In a graph of static shapes, a row count cannot be told from other sizes.
        if value.dim() != 2 or not has_free_symbols(value):
            continue
        try:
            matmul = QuantizedMatmul(node)
        except _UnknownNodeError:
            continue
        if matmul.operands:
            with graph.inserting_after(node):
                call = graph.call_function(matmul, (*matmul.operands, *matmul.constants))
            call.meta["val"] = value
            node.replace_all_uses_with(call)
            graphs.erase_unused(list(matmul.calls))


def expand_matmuls(graph: fx.Graph) -> None:
    def insert_call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return graphs.insert_call(graph, target, *args, **kwargs)

    for node in [item for item in graph.nodes if isinstance(item.target, QuantizedMatmul)]:
        with graph.inserting_before(node), graphs.get_fake_mode(get_fake_value(node)):
            num_rows = insert_call(torch.ops.aten.sym_size.int, node.args[0], 0)
            node.replace_all_uses_with(node.target.replay(node.args, num_rows, insert_call))
        graphs.erase_unused([num_rows, node])
