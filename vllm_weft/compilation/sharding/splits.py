"""Keeps values sharded across vLLM's graph splits at attention.

Subgraphs are rewritten separately, without knowing how the next one uses the residual. So sharding
is planned on the full Dynamo graph and stored in `node.meta`. In a compile range where the pass
runs, those marks become ops: the subgraph before a split packs this rank's tokens, and the subgraph
after it gathers them. The rewrite then eliminates that gather like any other. If it cannot, the
result is still correct. Shapes at a split never change.
"""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from vllm_weft.compilation.graphs import get_fake_value, get_storage_ids
from vllm_weft.compilation.sharding import token_ops
from vllm_weft.compilation.sharding.flow import Flow, Role, is_gatherable
from vllm_weft.compilation.sharding.plan import get_unsharded_users
from vllm_weft.ops import collectives

# Keys of `node.meta`, which vLLM's graph split copies to the subgraphs and their placeholders.
PACKED = "weft_packed"
REPLICATED_INPUTS = "weft_replicated_inputs"


def mark_splits(
    graph: fx.Graph, flow: Flow, sharded: set[fx.Node], splitting_ops: list[str]
) -> None:
    from vllm.compilation.partition_rules import should_split

    subgraph_index: dict[fx.Node, int] = {}
    num_splits = 0
    for node in graph.nodes:
        is_split = should_split(node, splitting_ops)
        subgraph_index[node] = 2 * num_splits + is_split
        num_splits += is_split

    def get_later_users(node: fx.Node) -> list[fx.Node]:
        later = (user for user in node.users if subgraph_index[user] > subgraph_index[node])
        return [user for user in later if flow.roles.get(user) != Role.SHAPE]

    crossing_nodes = defaultdict(list)
    for node in filter(get_later_users, graph.nodes):
        for storage in get_storage_ids(get_fake_value(node)):
            crossing_nodes[storage].append(node)

    for node in sharded:
        users, x = get_later_users(node), get_fake_value(node)
        # Packing allocates a tensor, so aliases and other subgraphs would miss a write to it.
        node.meta[PACKED] = (
            len({subgraph_index[user] for user in users}) == 1
            and is_gatherable(x)
            and not set(users) & set(get_unsharded_users(flow, node, sharded))
            and [
                n
                for n in crossing_nodes[get_storage_ids(x).pop()]
                if subgraph_index[n] <= subgraph_index[node]
            ]
            == [node]
        )
    for node in sharded:
        if flow.roles[node] == Role.PER_TOKEN:
            node.meta[REPLICATED_INPUTS] = [
                index
                for index, operand in enumerate(node.all_input_nodes)
                if operand in flow.per_token[node]
                and not (
                    operand in sharded
                    and (subgraph_index[operand] == subgraph_index[node] or operand.meta[PACKED])
                )
            ]


def insert_split_ops(subgraph: fx.GraphModule, tp_size: int) -> fx.GraphModule:
    """A copy of `subgraph` with ops for its marks, or `subgraph` itself if it has no marks."""
    if not any(n.meta.get(PACKED) or n.meta.get(REPLICATED_INPUTS) for n in subgraph.graph.nodes):
        return subgraph
    _check_dispatch(subgraph.graph)
    graph = copy.deepcopy(subgraph.graph)
    output = graph.output_node()
    nodes = list(graph.nodes)
    for node in nodes:
        if node.op != "placeholder":
            inputs = node.all_input_nodes
            for index in node.meta.get(REPLICATED_INPUTS, ()):
                with graph.inserting_before(node):
                    marked = _insert_call_like(
                        inputs[index], collectives.assume_replicated, inputs[index]
                    )
                node.replace_input_with(inputs[index], marked)
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in (candidate for candidate in nodes if candidate.meta.get(PACKED)):
        if node.op == "placeholder":
            users = list(node.users)
            with graph.inserting_before(first_call):
                gathered = _insert_token_major_call(node, collectives.gather_packed, tp_size)
            for user in users:
                user.replace_input_with(node, gathered)
        elif node in output.all_input_nodes:
            with graph.inserting_before(output):
                output.replace_input_with(
                    node, _insert_token_major_call(node, collectives.pack_own_rows, tp_size)
                )
    return fx.GraphModule(subgraph, graph)


def _check_dispatch(graph: fx.Graph) -> None:
    """Both sides of a split must use one compile range, which vLLM selects by the first SymInt."""
    inputs = get_fake_value(graph.find_nodes(op="placeholder"))
    size = next((candidate for candidate in inputs if isinstance(candidate, torch.SymInt)), None)
    for node in graph.nodes if size is not None else ():
        if node.meta.get(PACKED) and not token_ops.is_statically_equal(
            size, token_ops.get_num_tokens(get_fake_value(node))
        ):
            raise RuntimeError(
                f"vLLM would select the compile range for {node.name} by {size}, which is not its "
                "token count. Set VLLM_WEFT_PASSES=-sequence_parallel for this model."
            )


def _insert_call_like(template: fx.Node, target: Any, *args: Any) -> fx.Node:
    node = template.graph.call_function(target, args)
    node.meta["example_value"] = get_fake_value(template)
    return node


def _insert_token_major_call(node: fx.Node, op: Any, tp_size: int) -> fx.Node:
    """Insert `op` on `node`, with the token axis as dimension 0."""
    x, reshape = get_fake_value(node), torch.ops.aten.reshape.default
    if not (axis := token_ops.get_token_axis(x)):
        return _insert_call_like(node, op, node, tp_size)
    shape = [-1, *token_ops.get_per_token_shape(x)]
    flat = node.graph.call_function(reshape, (node, shape))
    return _insert_call_like(
        node, reshape, node.graph.call_function(op, (flat, tp_size)), [1] * axis + shape
    )
