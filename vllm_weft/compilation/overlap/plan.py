"""Chooses the nodes to chunk: each collective, and the paths to the matmuls on either side."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import SymInt, Tensor, fx

from vllm_weft.compilation.graphs import get_fake_value, get_tensors, get_wrapped_op_name
from vllm_weft.compilation.memory.aliases import get_view_base
from vllm_weft.compilation.memory.peak import BufferTracker, estimate_peak
from vllm_weft.compilation.overlap import rules
from vllm_weft.compilation.overlap.rules import Kind, Rule
from vllm_weft.compilation.sharding import token_ops
from vllm_weft.compilation.sharding.flow import is_gatherable
from vllm_weft.compilation.sharding.token_ops import is_statically_equal
from vllm_weft.ops import async_collectives
from vllm_weft.ops.collectives import get_shard_size

# Activations grow linearly with the token count, so any large count gives the same comparison.
_NUM_ESTIMATED_TOKENS = 4096


@dataclass
class Plan:
    # The graph's token count: an integer, or the input that holds it.
    num_tokens: Any = 0
    # tp_size if the graph is sequence-parallel, else 1.
    num_shards: int = 1
    # The nodes to chunk, in graph order.
    chunked: dict[fx.Node, Rule] = field(default_factory=dict)
    # For each reason, the number of collectives or matmuls that stay unchunked.
    skip_reasons: Counter[str] = field(default_factory=Counter)

    def is_unsharded_size(self, size: Any) -> bool:
        return is_statically_equal(size, get_fake_value(self.num_tokens))

    def is_shard_size(self, size: Any) -> bool:
        return self.num_shards > 1 and is_statically_equal(
            size, get_shard_size(get_fake_value(self.num_tokens), self.num_shards)
        )

    def has_token_rows(self, x: Tensor) -> bool:
        if token_ops.get_token_axis(x) is None:
            return False
        size = token_ops.get_num_tokens(x)
        return self.is_unsharded_size(size) or self.is_shard_size(size)

    def get_nodes(self, kind: Kind) -> list[fx.Node]:
        return [node for node, rule in self.chunked.items() if rule.kind == kind]


def plan_chunks(graph: fx.Graph, tp_size: int, moe_reason: str | None = None) -> Plan:
    """`moe_reason` says why MoE layers cannot run on chunks, if they cannot."""
    plan, collectives = Plan(), list(filter(rules.is_collective, graph.nodes))
    if not collectives:
        return plan
    plan.num_tokens = _find_num_tokens(graph, collectives[0])
    if plan.num_tokens is None:
        plan.skip_reasons["its row count is not the token count, or is 1"] = len(collectives)
        return plan
    kinds = {rules.COLLECTIVES[get_wrapped_op_name(node)] for node in collectives}
    plan.num_shards = 1 if kinds == {async_collectives.ALL_REDUCE} else tp_size

    candidates: dict[fx.Node, Rule] = {}
    for node in graph.nodes:
        rule = None if moe_reason and rules.is_moe_layer(node) else rules.find_rule(node)
        if rule and _fits_chunks(plan, node, rule, candidates):
            candidates[node] = rule
    oversized = _find_oversized_matmuls(graph, candidates)
    chosen, num_unchunked = _choose_nodes(candidates, oversized)
    if num_unchunked:
        plan.skip_reasons["merging a matmul's chunks would raise the peak memory"] = num_unchunked
    plan.chunked = {node: rule for node, rule in candidates.items() if node in chosen}
    for node in (item for item in collectives if item not in chosen):
        reason = "no matmul that can run on token chunks is next to it"
        if node not in candidates:
            reason = "its rows are not the graph's tokens, or are not contiguous"
        plan.skip_reasons[reason] += 1
    return plan


def _find_num_tokens(graph: fx.Graph, collective: fx.Node) -> Any:
    values = get_fake_value([collective.args[0], collective])
    is_scatter = get_wrapped_op_name(collective) == "weft::reduce_scatter_rows"
    if token_ops.get_token_axis(x := values[0 if is_scatter else 1]) is None:
        return None
    if isinstance(size := token_ops.get_num_tokens(x), int):
        return size if size > 1 else None
    inputs = graph.find_nodes(op="placeholder")
    sizes = (node for node in inputs if isinstance(get_fake_value(node), SymInt))
    return next((node for node in sizes if is_statically_equal(get_fake_value(node), size)), None)


def _fits_chunks(plan: Plan, node: fx.Node, rule: Rule, candidates: dict[fx.Node, Rule]) -> bool:
    results = get_tensors(get_fake_value(node))
    if rule.kind == Kind.GETITEM:
        return bool(results) and rule.operands[0] in candidates
    if not all(map(plan.has_token_rows, results + get_tensors(get_fake_value(rule.operands)))):
        return False
    # A merged tensor is contiguous. A view is taken again from its merged base.
    return bool(get_view_base(node)) or all(map(is_gatherable, results))


def _find_oversized_matmuls(graph: fx.Graph, candidates: dict[fx.Node, Rule]) -> set[fx.Node]:
    """The matmuls whose output does not fit twice within the graph's peak, as a merge needs."""
    buffers = BufferTracker(graph, _NUM_ESTIMATED_TOKENS)
    peak = estimate_peak(graph, _NUM_ESTIMATED_TOKENS)
    user_counts, oversized = buffers.count_users(), set()
    for node, live in zip(graph.nodes, buffers.get_live_bytes(list(graph.nodes)), strict=True):
        if node in candidates and candidates[node].kind == Kind.MATMUL:
            growth = buffers.get_allocated_bytes(node) - buffers.get_freed_bytes(node, user_counts)
            oversized |= {node} if live + growth > peak else set()
        user_counts.subtract(buffers.get_storage_uses(node))
    return oversized


def _choose_nodes(
    candidates: dict[fx.Node, Rule], oversized: set[fx.Node]
) -> tuple[set[fx.Node], int]:
    """The nodes to chunk, and the number of `oversized` matmuls that were left out.

    Memory estimates may differ between ranks, so `oversized` affects no collective or its input.
    """

    def get_operands(node: fx.Node) -> list[fx.Node]:
        return [operand for operand in candidates[node].operands if operand in candidates]

    def get_users(node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if user in candidates and node in get_operands(user)]

    matmuls = {node for node, rule in candidates.items() if rule.kind == Kind.MATMUL}
    after_matmuls = _find_reachable(matmuls, get_users)
    next_to_matmuls = after_matmuls | _find_reachable(matmuls, get_operands)
    collectives = {node for node in next_to_matmuls if candidates[node].kind == Kind.COLLECTIVE}
    before, after = (_find_reachable(collectives, step) for step in (get_operands, get_users))
    excluded = (oversized & after) - before
    anchors = collectives | (matmuls & (before | after)) - _find_reachable(excluded, get_users)
    chosen = _find_reachable(anchors, get_users) & _find_reachable(anchors, get_operands)
    # A norm after the last collective is chunked too, which saves merging both of its operands.
    chosen |= _find_reachable(collectives, lambda node: set(get_users(node)) - matmuls)
    items = (node for node, rule in candidates.items() if rule.kind == Kind.GETITEM)
    for item in items:
        (chosen.add if item.args[0] in chosen else chosen.discard)(item)
    return chosen, len(excluded)


def _find_reachable(
    roots: set[fx.Node], get_neighbors: Callable[[fx.Node], Iterable[fx.Node]]
) -> set[fx.Node]:
    reached, stack = set(roots), list(roots)
    while stack:
        new = set(get_neighbors(stack.pop())) - reached
        reached |= new
        stack += new
    return reached
