"""Keeps a fusion only if it does not raise the peak memory."""

import copy

from torch import fx

from vllm_weft.compilation.base import Outcome, Pass, Tokens
from vllm_weft.compilation.memory.peak import estimate_peak


def rewrite_with_peak_guard(fusion: Pass, graph: fx.Graph, tokens: Tokens) -> Outcome:
    """Apply `fusion`, and revert it if the peak exceeds what vLLM reserves.

    vLLM reserves activation memory for the maximum token count, so the peak of a smaller compile
    range may rise up to that amount.
    """
    original = copy.deepcopy(graph)
    outcome = fusion.rewrite(graph, tokens)
    if not outcome.rewrites:
        return outcome
    range_end, max_num_tokens = fusion.most_tokens(tokens), fusion.most_tokens(Tokens())
    before, after = estimate_peak(original, range_end), estimate_peak(graph, range_end)
    if after * range_end > before * max_num_tokens:
        _restore_graph(graph, original)
        outcome.left_alone["it would raise the peak memory"] += outcome.rewrites
        outcome = Outcome(left_alone=outcome.left_alone)
        outcome.peaks["peak_bytes_if_applied"], after = after, before
    outcome.peaks.update(peak_bytes_before=before, peak_bytes_after=after)
    return outcome


def _restore_graph(graph: fx.Graph, original: fx.Graph) -> None:
    for node in reversed(list(graph.nodes)):
        if node.op != "placeholder":
            graph.erase_node(node)
    inputs = (source.find_nodes(op="placeholder") for source in (original, graph))
    copies = dict(zip(*inputs, strict=True))
    for node in original.nodes:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
