"""Removes the copies that functionalization puts around in-place ops."""

from torch import fx

from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.compilation.memory.in_place import restore_in_place


class InPlace(Pass):
    name = "in_place"
    stage = Stage.LOWERED
    is_timed = False
    no_match = "the graph has no functionalized call"

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        from vllm.compilation.passes.inductor_pass import get_pass_context

        inputs = graph.find_nodes(op="placeholder")
        donated = [inputs[index] for index in get_pass_context().donated_input_ids]
        return restore_in_place(graph, donated=donated, partial_writes_only=True)
