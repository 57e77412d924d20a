"""What a pass changed in a graph, as a unified diff with one line for each node."""

import difflib
import re

from torch import fx


def format_nodes(graph: fx.Graph) -> list[str]:
    """User counts are omitted: they change on nodes that a pass did not touch."""
    nodes = (node for node in graph.nodes if node.op != "placeholder")
    return [re.sub(r" : .*?\[num_users=\d+\]", "", node.format_node() or "") for node in nodes]


def compute_diff(before: list[str], graph: fx.Graph) -> str:
    after = format_nodes(graph)
    return "\n".join(difflib.unified_diff(before, after, "before", "after", lineterm=""))
