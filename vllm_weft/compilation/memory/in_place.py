"""Converts functionalized calls back to in-place calls, using only each op's schema.

A functionalized call copies the arguments that the op mutates, and scatters write the copies back.
The analysis assumes that the call mutated the originals, and follows their aliases through the
graph. A scatter that would copy a view onto itself is removed. If any other node would read an
overwritten value, the call is left unchanged.
"""

import heapq
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from vllm_weft.compat import fx_functionalization as functionalization
from vllm_weft.compat.fx_ops import OpOverload, get_schema
from vllm_weft.compat.fx_values import tree_leaves, tree_map
from vllm_weft.compilation import graphs
from vllm_weft.compilation.base import Outcome
from vllm_weft.compilation.graphs import (
    get_arg,
    get_fake_mode,
    get_fake_value,
    get_storage_ids,
    get_tensors,
)
from vllm_weft.compilation.memory import aliases

aten = torch.ops.aten
WRAPPERS = (functionalization.auto_functionalized, functionalization.auto_functionalized_v2)
# For each op that writes its second argument into its first, the view that it writes to.
_SCATTER_VIEWS: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
    aten.copy.default: lambda base, *_: base,
    aten.copy_.default: lambda base, *_: base,
}


class _UnsafeRewriteError(Exception):
    """Its message is the reason that the call stays functionalized."""


def find_functionalized_calls(graph: fx.Graph) -> list[fx.Node]:
    return sorted(n for item in WRAPPERS for n in graph.find_nodes(op="call_function", target=item))


def restore_in_place(
    graph: fx.Graph, *, donated: Collection[fx.Node] = (), partial_writes_only: bool = False
) -> Outcome:
    """Make every functionalized call in-place where that is safe.

    `donated` lists the inputs that may be overwritten. `partial_writes_only` restricts the
    rewrite to calls that mutate part of a buffer, since Inductor reinplaces the others.
    """
    outcome = Outcome()
    for node in find_functionalized_calls(graph):
        op = node.args[0]
        # An out= overload receives no buffers, and a wrapped subgraph has no schema.
        if not isinstance(op, OpOverload) or functionalization.is_out_variant_call(op, node.kwargs):
            continue
        call = _FunctionalizedCall(node)
        try:
            if partial_writes_only and not call.has_partial_write:
                raise _UnsafeRewriteError("Inductor reinplaces the call where that is safe")
            analysis = _AliasAnalysis(call, donated)
        except _UnsafeRewriteError as reason:
            outcome.leave(str(reason))
            graphs.erase_unused(call.new_views)
        else:
            analysis.commit()
            outcome.rewrites += 1
            outcome.totals["scatters_removed"] += len(analysis.redundant)
    return outcome


class _FunctionalizedCall:
    """A v1 or v2 functionalized call, decoded into the equivalent in-place call."""

    def __init__(self, node: fx.Node) -> None:
        self.node, self.kwargs = node, dict[str, Any](node.kwargs)
        self.op = get_arg(node, 0)
        self.new_views: list[fx.Node] = []
        names = functionalization.get_mutable_names(self.op)
        # The wrapper returns the op's outputs, followed by a copy of each of these.
        self.buffers: list[Any]
        # For v2, the mutated views of each buffer.
        self.views: dict[int, list[fx.Node]] = defaultdict(list)
        if node.target is functionalization.auto_functionalized:
            self.buffers = [self.kwargs.get(name) for name in names]
        else:
            self.buffers, views = functionalization.pop_view_arguments(self.op, self.kwargs)
            self.kwargs |= tree_map(self._insert_view, views)
        leaves = tree_leaves([self.kwargs.get(name) for name in names])
        self.written: list[fx.Node] = [leaf for leaf in leaves if leaf is not None]
        others = tree_leaves([item for name, item in self.kwargs.items() if name not in names])
        self.read = [leaf for leaf in others if isinstance(leaf, fx.Node)]
        self.num_op_outputs = max(len(get_schema(self.op).returns), 1)

    @property
    def has_partial_write(self) -> bool:
        """Whether the call mutates part of a buffer, which requires a scatter."""
        roots = [get_fake_value(aliases.get_root_base(item)) for item in self.written]
        return self.node.target is WRAPPERS[0] and any(
            not statically_known_true(x.numel() == root.numel())
            for x, root in zip(get_fake_value(self.written), roots, strict=True)
        )

    def _insert_view(self, info: Any) -> fx.Node | None:
        if info is None:
            return None
        base = self.buffers[info.base_index]
        if hasattr(info, "storage_offset"):
            view = aten.as_strided.default, base, info.size, info.stride, info.storage_offset
        elif hasattr(info, "dim"):
            view = aten.slice.Tensor, base, info.dim, info.start, info.end
        else:
            self.views[info.base_index].append(base)
            return base
        with self.node.graph.inserting_before(self.node):
            self.new_views.append(graphs.insert_call(self.node.graph, *view))
        self.views[info.base_index].append(self.new_views[-1])
        return self.new_views[-1]

    def find_buffer_outputs(self) -> dict[fx.Node, Any]:
        """Map each `getitem` node that extracts a copied buffer to the original buffer."""
        outputs = {}
        pending = [(user, [None] * self.num_op_outputs + self.buffers) for user in self.node.users]
        for user, choices in pending:
            if user.target is not operator.getitem:
                raise _UnsafeRewriteError("the wrapper's output tuple is used directly")
            if isinstance(buffer := choices[get_arg(user, 1)], list):
                pending += [(item, buffer) for item in user.users]
            elif buffer is not None:
                outputs[user] = buffer
        return outputs


@dataclass
class _Alias:
    """A node's value once the call is in-place. The sets hold mutated arguments of the call."""

    fake: Any
    # The arguments whose new values it must hold, where it overlaps them.
    up_to_date: frozenset[fx.Node] = field(default_factory=frozenset)
    # The arguments that it covers completely.
    covered: frozenset[fx.Node] = field(default_factory=frozenset)


class _AliasAnalysis:
    """The constructor raises `_UnsafeRewriteError` unless `commit` preserves every value."""

    def __init__(self, call: _FunctionalizedCall, donated: Collection[fx.Node]) -> None:
        self.call, self.results = call, call.find_buffer_outputs()
        self.redundant: list[fx.Node] = []
        self.written_back: set[fx.Node] = set()
        roots = {aliases.get_root_base(item) for item in call.written}
        inputs = {node for node in roots if node.op in ("placeholder", "get_attr")}
        self.retained_storages = get_storage_ids(
            get_fake_value([node for node in inputs if node not in donated])
        )
        placeholders = call.node.graph.find_nodes(op="placeholder") if inputs else ()
        roots.update(
            p
            for p in placeholders
            if get_storage_ids(get_fake_value(p)) & get_storage_ids(get_fake_value(list(inputs)))
        )
        self.aliases = {node: _Alias(get_fake_value(node)) for node in roots}

        queue = sorted({call.node, *self.results, *(user for n in roots for user in n.users)})
        seen = set(queue)
        while queue:
            self._visit(node := heapq.heappop(queue))
            for user in node.users.keys() - seen if node in self.aliases else ():
                seen.add(user)
                heapq.heappush(queue, user)
        for item in set(call.written) - self.written_back:
            if get_storage_ids(self._get_fake_value(item)) & self.retained_storages:
                raise _UnsafeRewriteError("the op mutates a graph input that is not donated")

    def _get_fake_value(self, nodes: Any) -> Any:
        return fx.map_arg(
            nodes, lambda n: self.aliases[n].fake if n in self.aliases else get_fake_value(n)
        )

    def _run_on_fake_values(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = self._get_fake_value((args, kwargs))
        with get_fake_mode(args):
            return target(*args, **kwargs)

    def _find_overlapping_arguments(self, fake: Any) -> set[fx.Node]:
        written = self.call.written
        return {
            w
            for w in written
            for x in get_tensors(fake)
            if aliases.may_overlap(x, self._get_fake_value(w))
        }

    def _visit(self, node: fx.Node) -> None:
        is_later = node > self.call.node
        if node is self.call.node:
            self._check_arguments()
        elif node in self.results:
            buffer = self.results[node]
            written = frozenset(
                self.call.views.get(get_arg(node, 1) - self.call.num_op_outputs, [buffer])
            )
            self.aliases[node] = _Alias(self._get_fake_value(buffer), written, written)
        elif is_later and self._is_redundant(node):
            self.redundant.append(node)
        elif is_later and any(
            item in self.aliases
            for item in graphs.get_mutated_arguments(node.target, node.args, node.kwargs)
        ):
            raise _UnsafeRewriteError("another op writes to the buffer later")
        elif (base := aliases.get_view_base(node)) in self.aliases:
            parent = self.aliases[base]
            fake = self._run_on_fake_values(node.target, node.args, node.kwargs)
            counts = [sum(x.numel() for x in get_tensors(item)) for item in (fake, parent.fake)]
            covers_base = (
                statically_known_true(counts[0] == counts[1])
                and node.target is not aten.as_strided.default
            )
            self.aliases[node] = _Alias(
                fake, parent.up_to_date, parent.covered if covers_base else frozenset()
            )
        elif is_later and node.target is not aten.sym_size.int:
            self._check_user(node)

    def _check_arguments(self) -> None:
        written, read = (
            self._get_fake_value(self.call.written),
            get_tensors(self._get_fake_value(self.call.read)),
        )
        pairs = itertools.chain(
            itertools.combinations(written, 2), itertools.product(written, read)
        )
        if any(map(aliases.has_internal_overlap, written)) or any(
            aliases.may_overlap(*p) for p in pairs
        ):
            raise _UnsafeRewriteError("the op's arguments overlap")

    def _check_user(self, node: fx.Node) -> None:
        read = [item for item in node.all_input_nodes if item in self.aliases]
        for alias in map(self.aliases.__getitem__, read):
            if self._find_overlapping_arguments(alias.fake) - alias.up_to_date:
                raise _UnsafeRewriteError("the old value is read later")
        if node.op != "output":
            return
        # The caller may write to what it gets back, so outputs must not come to share memory.
        for item in read:
            if (
                get_storage_ids(self._get_fake_value(item)) - get_storage_ids(get_fake_value(item))
            ) & self.retained_storages:
                raise _UnsafeRewriteError("an output would share memory with a graph input")
        for a, b in itertools.combinations(read, 2):
            if get_storage_ids(get_fake_value(a)) != get_storage_ids(
                get_fake_value(b)
            ) and aliases.may_overlap(*self._get_fake_value((a, b))):
                raise _UnsafeRewriteError("two outputs would share memory")

    def _is_redundant(self, node: fx.Node) -> bool:
        """Whether `node` would copy a view onto itself. If so, record it as an alias."""
        if node.target not in _SCATTER_VIEWS or not all(a in self.aliases for a in node.args[:2]):
            return False
        base, source = self.aliases[get_arg(node, 0)], self.aliases[get_arg(node, 1)]
        target: Tensor = self._run_on_fake_values(
            _SCATTER_VIEWS[node.target], (node.args[0], *node.args[2:]), node.kwargs
        )
        if not (
            aliases.is_same_view(target, source.fake)
            and aliases.has_same_layout(base.fake, get_fake_value(node))
        ):
            return False
        stale = self._find_overlapping_arguments(source.fake) - source.up_to_date
        refreshed = source.up_to_date & source.covered
        if node.target is aten.copy_.default:
            if stale:
                return False
            self.written_back |= refreshed
        self.aliases[node] = _Alias(
            base.fake, (base.up_to_date - stale) | refreshed, base.covered | source.covered
        )
        return True

    def commit(self) -> None:
        call, graph = self.call, self.call.node.graph
        for node, alias in self.aliases.items():
            node.meta["val"] = alias.fake
        schema = get_schema(call.op).arguments
        args = [call.kwargs.get(a.name, a.default_value) for a in schema if not a.kwarg_only]
        kwargs = {
            a.name: call.kwargs[a.name] for a in schema if a.kwarg_only and a.name in call.kwargs
        }
        with graph.inserting_before(call.node):
            in_place = graphs.insert_call(graph, call.op, *args, **kwargs)
        wrapper_nodes = [call.node, *call.node.users, *self.results, *self.redundant]
        for user in list(call.node.users):
            if get_arg(user, 1) < call.num_op_outputs > 1:
                user.replace_input_with(call.node, in_place)
                user.meta["val"] = get_fake_value(in_place)[get_arg(user, 1)]
                wrapper_nodes.remove(user)
            elif get_arg(user, 1) < call.num_op_outputs:
                user.replace_all_uses_with(in_place)
        for node, buffer in self.results.items():
            node.replace_all_uses_with(buffer)
        for node in self.redundant:
            node.replace_all_uses_with(get_arg(node, 0))
        views = [node for node in self.aliases if node > call.node and aliases.get_view_base(node)]
        graphs.erase_unused(sorted({*wrapper_nodes, *views}))
