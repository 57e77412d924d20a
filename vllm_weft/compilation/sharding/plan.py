"""Chooses the values to shard, as a minimum cut whose cost is the bytes gathered.

The original graph gathers directly after each source, which is one of the cuts. So the plan never
sends more bytes than the original.
"""

from typing import Any

from torch import fx

from vllm_weft.compilation.graphs import get_fake_value
from vllm_weft.compilation.sharding.flow import SINKS, SOURCES, Flow, Role, is_gatherable
from vllm_weft.compilation.sharding.token_ops import get_per_token_shape

# Minimize bytes first, then the number of gathers, then prefer a gather before a reshape.
_BYTE_COST, _GATHER_COST = 1 << 40, 1 << 20


def get_bytes_per_token(x: Any) -> int:
    return int(get_per_token_shape(x).numel() * x.itemsize)


def get_unsharded_users(flow: Flow, node: fx.Node, sharded: set[fx.Node]) -> list[fx.Node]:
    """The users of `node` that need all of its tokens."""
    return [
        user
        for user in node.users
        if flow.roles.get(user) not in SINKS and (user not in sharded or user not in flow.per_token)
    ]


def choose_sharded_nodes(flow: Flow, *, only_savings: bool) -> set[fx.Node]:
    """The nodes to shard: all that add no traffic, or with `only_savings` those that reduce it."""
    chosen = _find_minimum_cut(flow, smallest=only_savings)
    sharded: set[fx.Node] = set()
    for node in filter(chosen.__contains__, flow.roles):
        role = flow.roles[node]
        if role in SOURCES:
            unsharded_users = get_unsharded_users(flow, node, chosen)
            sharded_users = [
                u for u in node.users if u not in unsharded_users and flow.roles[u] != Role.SHAPE
            ]
            # An all-reduce is faster than a reduce-scatter followed directly by a gather.
            keep = bool(sharded_users) and not (unsharded_users and role == Role.REDUCED)
        else:
            keep = any(operand in sharded for operand in flow.per_token[node])
        if keep:
            sharded.add(node)
    return sharded


def _find_minimum_cut(flow: Flow, *, smallest: bool) -> set[fx.Node]:
    import networkx

    # An edge with no capacity cannot be cut.
    network: networkx.DiGraph[object] = networkx.DiGraph()
    network.add_nodes_from(("sharded", "unsharded"))
    nodes = list(filter(flow.can_shard, flow.roles))
    for node in nodes:
        role, gathered = flow.roles[node], (node, "gathered")
        network.add_edge(node, gathered)
        if is_gatherable(x := get_fake_value(node)):
            cost = get_bytes_per_token(x) * _BYTE_COST + _GATHER_COST + (role == Role.RESHAPE)
            network.edges[node, gathered]["capacity"] = cost
        if role in SOURCES:
            network.add_edge("sharded", node)
        elif role == Role.GETITEM:
            network.add_edge(node, flow.per_token[node][0])
        for user in node.users:
            if flow.roles.get(user) not in SINKS:
                network.add_edge(gathered, user if user in flow.per_token else "unsharded")
    # Of equal cuts, networkx returns the one nearest to the second terminal.
    if smallest:
        _, (_, partition) = networkx.minimum_cut(network.reverse(), "unsharded", "sharded")
    else:
        _, (partition, _) = networkx.minimum_cut(network, "sharded", "unsharded")
    return partition & set(nodes)
