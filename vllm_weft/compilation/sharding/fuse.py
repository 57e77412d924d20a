"""Fuses a reduce-scatter, an add-norm and an all-gather into one CPU collective."""

import operator
from typing import Any

import torch
from torch import fx

from vllm_weft.compat.fx_ops import get_op_name
from vllm_weft.compilation import graphs
from vllm_weft.compilation.graphs import get_fake_value
from vllm_weft.ops import collectives

aten = torch.ops.aten


def fuse_norm_steps(graph: fx.Graph) -> int:
    gathers = graph.find_nodes(op="call_function", target=collectives.all_gather_rows)
    return sum(
        _fuse_norm_step(graph, gather) for gather in gathers if get_fake_value(gather).is_cpu
    )


class _Chain:
    """Follows producers through single-user nodes, and records those nodes."""

    def __init__(self) -> None:
        self.nodes: list[fx.Node] = []

    def match_producer(self, node: Any, name: str) -> Any:
        """The call of op `name` that produces `node`, looking through reshapes, or None."""
        visited = []
        while isinstance(node, fx.Node) and len(node.users) == 1:
            visited.append(node)
            if _get_target_name(node) == name:
                self.nodes += visited
                return node
            if node.target is not aten.reshape.default:
                break
            node = node.args[0]
        return None


def _get_target_name(node: fx.Node) -> str:
    return get_op_name(node.target) or getattr(node.target, "__name__", "")


def _fuse_norm_step(graph: fx.Graph, gather: fx.Node) -> bool:
    chain = _Chain()
    if (item := chain.match_producer(gather.args[0], "getitem")) and item.args[1] == 0:
        add = norm = item.args[0]
        residual_outs = [user for user in norm.users if user is not item]
        if _get_target_name(norm) != "vllm_ir::fused_add_rms_norm" or any(
            user.args[1] != 1 for user in residual_outs
        ):
            return False
    elif norm := chain.match_producer(gather.args[0], "vllm_ir::rms_norm"):
        add = norm.args[0]
        while add.target is aten.reshape.default and len(add.users) == 1:
            chain.nodes.append(add)
            add = add.args[0]
        residual_outs = [add]
        if add.target is not aten.add.Tensor or add.kwargs:
            return False
    else:
        return False
    named = graphs.bind_arguments(norm.target, norm.args, norm.kwargs)
    for index in (0, 1):
        branch, residual = add.args[index], add.args[1 - index]
        branch_chain, scale = _Chain(), 1.0
        if (mul := branch_chain.match_producer(branch, "aten::mul")) and isinstance(
            mul.args[1], int | float
        ):
            branch, scale = mul.args[0], float(mul.args[1])
        if scatter := branch_chain.match_producer(branch, "weft::reduce_scatter_rows"):
            break
    else:
        return False
    x, shard, normed = get_fake_value((scatter.args[0], scatter, gather))
    operands = graphs.get_tensors(get_fake_value([add, residual, norm]))
    if named["variance_size"] is not None or x.dim() != 2 or normed.dim() != 2:
        return False
    if not isinstance(residual, fx.Node) or any(
        operand.dtype != x.dtype or operand.shape[-2:] != shard.shape for operand in operands
    ):
        return False

    def reshape_to_rank(node: fx.Node, num_dims: int) -> fx.Node:
        if get_fake_value(node).dim() == num_dims:
            return node
        return graphs.insert_call(
            graph, aten.reshape.default, node, [*[1] * (num_dims - 2), -1, x.shape[1]]
        )

    weight = named["weight"]
    # Gemma's weight is computed in the graph, possibly after the add.
    if weight is not None and weight > add:
        return False
    with graph.inserting_before(add):
        arguments = scatter.args[0], reshape_to_rank(residual, 2), weight, named["epsilon"], scale
        fused = graphs.insert_call(graph, collectives.reduce_scatter_norm_gather, *arguments)
        gather.replace_all_uses_with(graphs.insert_call(graph, operator.getitem, fused, 0))
        for residual_out in residual_outs:
            new = graphs.insert_call(graph, operator.getitem, fused, 1)
            residual_out.replace_all_uses_with(
                reshape_to_rank(new, get_fake_value(residual_out).dim())
            )
    graphs.erase_unused(
        sorted({gather, norm, add, *residual_outs, *chain.nodes, *branch_chain.nodes})
    )
    return True
