"""Fuses the sum over a token's experts with the add-norm that follows the MoE layer."""

import operator

import torch
from torch import fx

from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.compilation.fusion import aten as find
from vllm_weft.compilation.graphs import get_fake_value, insert_call
from vllm_weft.layers.interfaces import SupportsFusedNorm
from vllm_weft.selection.ranges import Selection


class ExpertSumNorm(Pass):
    name = "expert_sum_norm"
    stage = Stage.AFTER_VLLM
    is_fusion = True
    no_match = "the graph has no MoE layer without shared experts"

    def _get_layer_selections(self) -> list[Selection]:
        compilation = self.config.compilation_config
        layers = (compilation.static_forward_context[n] for n in compilation.static_all_moe_layers)
        return [
            layer.fused_norm_selection
            if isinstance(layer, SupportsFusedNorm)
            else "some MoE layers do not run moe_prefill"
            for layer in layers
        ]

    def _get_layer_reason(self) -> str | None:
        """Identical layers share compiled code, so the pass needs all of them."""
        return next(
            (selection for selection in self._get_layer_selections() if isinstance(selection, str)),
            None,
        )

    def get_launch_range(self) -> Tokens | str:
        """The fused kernel is the last step of `moe_prefill`, so it has that range."""
        ranges = (
            selection for selection in self._get_layer_selections() if isinstance(selection, Tokens)
        )
        return self._get_layer_reason() or min(ranges, key=lambda tokens: tokens.start)

    def key(self) -> str:
        return f"{self.name} {self._get_layer_reason()}"

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        outcome = Outcome()
        functional = torch.ops.higher_order.auto_functionalized
        for node in graph.find_nodes(op="call_function", target=functional):
            if node.args[0] is not torch.ops.vllm.moe_forward.default:
                continue
            norm = _find_following_norm(node)
            if reason := self._get_layer_reason():
                outcome.leave(reason)
            elif norm is None:
                outcome.leave("no add-norm directly follows the layer")
            else:
                _replace_with_fused_op(node, norm)
                outcome.fuse(tokens, launches=1, bytes_per_token=2 * _get_row_bytes(norm.x))
        graph.eliminate_dead_code()
        return outcome


def _get_row_bytes(node: fx.Node) -> int:
    return int(get_fake_value(node).shape[-1] * get_fake_value(node).element_size())


def _find_following_norm(node: fx.Node) -> find.Norm | None:
    """The add-norm that is the layer's only user, if the layer has no optional arguments."""
    result, layer = find.get_output(node, 0), node.kwargs
    if result is None or len(node.users) != 1 or layer["input_ids"] is not None:
        return None
    if layer["hidden_dim_unpadded"] or layer["shared_experts_input"] is not None:
        return None
    (user, *other_users) = find.get_users(result)
    if other_users:
        return None
    # The norm is the user itself, or consumes the add that is.
    for candidate in (find.get_output(user, 0), *user.users):
        norm = find.match_norm(candidate)
        if norm and norm.insertion_point is user and norm.residual is not None:
            if find.skip_reshapes(norm.residual) is result:
                norm.x, norm.residual = norm.residual, norm.x
            return norm
    return None


def _replace_with_fused_op(node: fx.Node, norm: find.Norm) -> None:
    graph, layer = node.graph, node.kwargs
    with graph.inserting_before(norm.insertion_point):
        fused = insert_call(
            graph,
            torch.ops.weft.layer_moe_norm.default,
            layer["hidden_states"],
            layer["router_logits"],
            find.flatten_to_2d(norm.residual),
            norm.gamma,
            norm.epsilon,
            layer["layer_name"],
        )
        find.replace_uses(norm.normed, insert_call(graph, operator.getitem, fused, 0))
        find.replace_uses(norm.residual_out, insert_call(graph, operator.getitem, fused, 1))
