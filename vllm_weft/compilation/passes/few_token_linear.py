"""Runs the projections of a few tokens on `norm_linear`, with their norms and activations."""

import operator
from typing import Any

import torch
from torch import fx

from vllm_weft.compilation.base import Outcome, Pass, Stage, Tokens
from vllm_weft.compilation.fusion import aten as find
from vllm_weft.compilation.graphs import get_fake_value, insert_call
from vllm_weft.selection.features.few_token_linear import describe_weight
from vllm_weft.selection.features.requirements import MAX_DECODE_TOKENS

aten = torch.ops.aten


def _find_weight(transposed: fx.Node) -> fx.Node | None:
    """The graph input of which `transposed` is the transpose."""
    if not find.is_call(transposed, aten.t.default, aten.permute.default):
        return None
    weight = find.skip_reshapes(transposed.args[0])
    is_transpose = transposed.args[1:] in ((), ([1, 0],))
    return weight if is_transpose and weight.op == "placeholder" else None


def _get_unsupported_reason(node: fx.Node, weight: fx.Node | None) -> str | None:
    if (
        weight is None
        or get_fake_value(weight).stride(-1) != 1
        or get_fake_value(weight).dim() != 2
    ):
        return "its weight is computed, or not row-major"
    if not all(isinstance(size, int) for size in get_fake_value(weight).shape):
        return "its weight has a dynamic shape"
    num_rows = get_fake_value(node).shape[0]
    if (
        (num_rows > MAX_DECODE_TOKENS)
        if isinstance(num_rows, int)
        else not num_rows.node.expr.is_Symbol
    ):
        return "it has more rows than there are tokens"
    return "addmm with alpha or beta is not supported" if node.kwargs else None


def _find_addends(node: fx.Node, weight: fx.Node) -> tuple[Any, Any, fx.Node]:
    """The bias, any other term that the matmul adds, and the node that holds the sum."""

    def is_bias(term: Any) -> bool:
        expected = get_fake_value(weight).shape[:1], get_fake_value(weight).dtype
        is_input = isinstance(term, fx.Node) and term.op == "placeholder"
        return (
            is_input
            and get_fake_value(term).dim() == 1
            and (get_fake_value(term).shape, get_fake_value(term).dtype) == expected
        )

    if node.target is aten.addmm.default:
        return (node.args[0], None, node) if is_bias(node.args[0]) else (None, node.args[0], node)
    # On a GPU, Inductor moves the bias out when elementwise ops follow.
    (user, *other_users) = node.users
    if not other_users and find.is_call(user, aten.add.Tensor) and not user.kwargs:
        return next(((term, None, user) for term in user.args if is_bias(term)), (None, None, node))
    return None, None, node


class FewTokenLinear(Pass):
    name = "few_token_linear"
    stage = Stage.AFTER_VLLM  # vLLM's fused all-reduce and norm saves more, so it goes first.
    is_fusion = True
    no_match = "the graph has no unquantized projection"

    def get_launch_range(self) -> Tokens | str:
        ranges = list((self.kernel_plan.get_enabled_shapes(self.name) or {}).values())
        ends = [tokens.end or MAX_DECODE_TOKENS for tokens in ranges]
        return Tokens(min(tokens.start for tokens in ranges), max(ends)) if ranges else Tokens()

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        outcome = Outcome()
        for node in list(graph.nodes):
            if not find.is_call(node, aten.mm.default, aten.addmm.default) or not node.users:
                continue
            weight = _find_weight(node.args[-1])
            if reason := _get_unsupported_reason(node, weight):
                outcome.leave(reason)
                continue
            assert weight is not None
            shape = describe_weight(get_fake_value(weight))
            selection = self.kernel_plan.select_for_layer(self.name, shape, tokens)
            if isinstance(selection, str):
                outcome.leave(selection)
                continue
            if selection != tokens:
                outcome.leave(self._describe_partial_range(shape, selection))
            self._replace_with_fused_op(node, weight, outcome, tokens, selection)
            graph.eliminate_dead_code()
        return outcome

    def _describe_partial_range(self, shape: str, selection: Tokens) -> str:
        speedups = self.kernel_plan.get_shape_plan(self.name, shape).speedups
        losses = [x for count, x in speedups.items() if not selection.covers(Tokens(count, count))]
        ratio = f", where it measured down to {min(losses):.2f}x" if losses else ""
        return f"{shape} stays on cuBLAS outside {selection} tokens{ratio}"

    def _replace_with_fused_op(
        self, node: fx.Node, weight: fx.Node, outcome: Outcome, tokens: Tokens, selection: Tokens
    ) -> None:
        """`selection` is the part of the compile range `tokens` in which the kernel runs."""
        ops = torch.ops.weft
        # The last argument of `norm_linear` is `constant_weight`.
        op, *options = (
            (ops.norm_linear, True) if selection == tokens else (ops.layer_linear, *selection)
        )
        graph, x = node.graph, node.args[-2]
        bias, addend, projection = _find_addends(node, weight)
        norm = find.match_norm(x) if addend is None else None
        gated = find.match_gated_activation(projection) if addend is None else None
        activation, result = gated or (None, projection)
        keep_normed = norm is not None and find.get_users(norm.normed) != [node]

        with graph.inserting_before(norm.insertion_point if norm else node):
            norm_args: tuple[Any, ...] = (None, None, None)
            if norm:
                x, norm_args = (
                    find.flatten_to_2d(norm.x),
                    (norm.epsilon, norm.gamma, find.flatten_to_2d(norm.residual)),
                )
            arguments = x, weight, bias, activation, *norm_args, keep_normed, *options
            fused = insert_call(graph, op.default, *arguments)
            outputs = [
                insert_call(graph, operator.getitem, fused, i)
                for i in range(len(get_fake_value(fused)))
            ]
            if addend is not None:
                outputs[0] = insert_call(graph, aten.add.Tensor, addend, outputs[0])
            find.replace_uses(result, outputs[0])
            if norm and norm.residual is not None:
                find.replace_uses(norm.residual_out, outputs[1])
            if norm and keep_normed:
                find.replace_uses(norm.normed, outputs[-1])

        out_features, in_features = get_fake_value(weight).shape
        elements_saved = (in_features if norm and not keep_normed else 0) + (
            out_features if gated else 0
        )
        bytes_saved = 2 * elements_saved * get_fake_value(weight).element_size()
        outcome.fuse(tokens, launches=bool(norm) + bool(gated), bytes_per_token=bytes_saved)
