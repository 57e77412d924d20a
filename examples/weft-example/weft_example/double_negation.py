"""A pass that drops `-(-x)` in front of the ops that read it."""

import torch
from torch import fx

from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens


class DoubleNegation(Pass):
    name = "double_negation"
    stage = Stage.AFTER_VLLM
    no_match = "nothing is negated twice"

    def tokens(self) -> Tokens | str:
        return Tokens()  # Or a narrower range, or the reason that it is off.

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        outcome, negation = Outcome(), torch.ops.aten.neg.default
        for outer in graph.find_nodes(op="call_function", target=negation):
            if (inner := outer.args[0]).target is not negation:
                continue
            if all(torch.Tag.pointwise in getattr(user.target, "tags", ()) for user in outer.users):
                outer.replace_all_uses_with(inner.args[0])
                outcome.rewrites += 1
            else:
                outcome.leave("its reader may need a tensor of its own")
        graph.eliminate_dead_code()
        return outcome
