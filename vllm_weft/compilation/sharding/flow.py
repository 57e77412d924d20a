"""Dataflow analysis: finds the nodes that produce, propagate and consume token shards."""

import enum
import operator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from vllm_weft.compat.fx_ops import OpOverload, OpOverloadPacket, get_op_name
from vllm_weft.compilation.graphs import (
    get_fake_value,
    get_mutated_arguments,
    get_storage_ids,
    get_tensors,
)
from vllm_weft.compilation.sharding import token_ops
from vllm_weft.compilation.sharding.calls import get_op_calls
from vllm_weft.compilation.sharding.token_ops import OpCall
from vllm_weft.ops.collectives import get_shard_size


class Role(enum.Enum):
    # Sources: each is an all-gather of a reduce-scatter, of a shard or of a packed shard.
    REDUCED = enum.auto()
    GATHERED = enum.auto()
    UNPACKED = enum.auto()
    # Nodes that can run on shards.
    PER_TOKEN = enum.auto()
    RESHAPE = enum.auto()
    GETITEM = enum.auto()
    # Sinks, which use only this rank's tokens.
    CHUNK = enum.auto()
    PACK = enum.auto()
    # Reads only the shape.
    SHAPE = enum.auto()


SOURCES = (Role.REDUCED, Role.GATHERED, Role.UNPACKED)
SINKS = (Role.CHUNK, Role.PACK, Role.SHAPE)
_SINK_OPS = {"vllm::sequence_parallel_chunk_impl": Role.CHUNK, "weft::pack_own_rows": Role.PACK}


def is_tensor_parallel(call: OpCall, name: str) -> bool:
    return call.name == name and call.arguments["group_name"].partition(":")[0] == "tp"


@dataclass
class Flow:
    """Node roles, in graph order. A node without a role needs unsharded operands."""

    tp_size: int
    roles: dict[fx.Node, Role] = field(default_factory=dict)
    # For each node that can run on shards, the operands that are then sharded.
    per_token: dict[fx.Node, list[fx.Node]] = field(default_factory=dict)
    # For each other user of a shardable value, why it needs the unsharded value.
    unsupported_reasons: dict[fx.Node, str] = field(default_factory=dict)

    def can_shard(self, node: fx.Node) -> bool:
        return node in self.roles and self.roles[node] not in SINKS


class FlowAnalyzer:
    """Traverses a graph once, tracking which values are replicated across ranks.

    Only replicated values may be combined with a shard: each rank slices an operand from its own
    copy, and a partial sum or a column shard differs between ranks.

    `is_full_graph` means that the graph's per-token inputs are the model's, which are replicated.
    `functionalized_later` means that in-place ops are functionalized before the rewrite.
    """

    def __init__(self, tp_size: int, *, is_full_graph: bool, functionalized_later: bool) -> None:
        self.flow = Flow(tp_size)
        self.is_full_graph, self.functionalized_later = is_full_graph, functionalized_later
        self.replicated: set[fx.Node] = set()
        self.gathers: dict[fx.Node, OpCall] = {}
        # The storages that are mutated, and the subset that may now differ between ranks.
        self.mutated_storages: set[int] = set()
        self.divergent_storages: set[int] = set()

    def analyze(self, graph: fx.Graph) -> Flow:
        if not self.functionalized_later:
            for node in graph.nodes:
                mutated = get_mutated_arguments(node.target, node.args, node.kwargs)
                self.mutated_storages |= get_storage_ids(get_fake_value(list(mutated)))
        for node in graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self._visit_input(node)
            elif node.op == "output":
                self.flow.unsupported_reasons[node] = "graph outputs must be unsharded"
            else:
                self._visit_call(node)
        return self.flow

    def _visit_input(self, node: fx.Node) -> None:
        x = get_fake_value(node)
        if not isinstance(x, Tensor):
            return
        is_static = all(isinstance(size, int) for size in x.shape)
        # Tensor parallelism shards matrices. Norm weights and scales are vectors.
        if (x.dim() <= 1) if is_static else self.is_full_graph:
            self.replicated.add(node)

    def _visit_call(self, node: fx.Node) -> None:
        inputs = [item for item in node.all_input_nodes if get_tensors(get_fake_value(item))]
        is_replicated = [
            item in self.replicated and not self._uses_storage(item, self.divergent_storages)
            for item in inputs
        ]
        # Op targets need no recording, and include the collectives.
        is_op = isinstance(node.target, OpOverload | OpOverloadPacket)
        calls = get_op_calls(node) if any(is_replicated) or is_op else None
        if calls and len(calls) == 1 and self._visit_collective(node, calls[0]):
            self.replicated.add(node)
            return
        stays_replicated = (
            calls is not None
            and all(is_replicated)
            and all(map(token_ops.preserves_replication, calls))
        )
        if stays_replicated:
            self.replicated.add(node)
        reads_shard = any(map(self.flow.can_shard, inputs))
        if reads_shard and (reason := self._assign_role(node, inputs, calls, all(is_replicated))):
            self.flow.unsupported_reasons[node] = reason
        for item in calls or ():
            mutated_storages = get_storage_ids(
                list(get_mutated_arguments(item.op, item.args, item.kwargs))
            )
            self.mutated_storages |= mutated_storages
            self.divergent_storages |= set() if stays_replicated else mutated_storages
        if calls is None and self.functionalized_later:
            self.divergent_storages |= get_storage_ids(get_fake_value(inputs))

    @staticmethod
    def _uses_storage(node: fx.Node, storage_ids: set[int]) -> bool:
        return bool(get_storage_ids(get_fake_value(node)) & storage_ids)

    def _visit_collective(self, node: fx.Node, call: OpCall) -> bool:
        """Return whether the node's value is replicated regardless of its operands."""
        first = node.all_input_nodes[0] if node.all_input_nodes else None
        role = None
        if is_tensor_parallel(call, "vllm::all_reduce"):
            role = Role.REDUCED
        elif call.name == "weft::gather_packed":
            role = Role.UNPACKED
        elif is_tensor_parallel(call, "vllm::all_gather"):
            if call.arguments["dim"] % call.result.dim() == 0:
                self.gathers[node] = call
                # If tp_size divides a static size, no slice removes padding.
                if isinstance(call.result.shape[0], int) and not self._is_sliced(node):
                    role = Role.GATHERED
        elif first in self.gathers and self._removes_padding(call, self.gathers[first]):
            role = Role.GATHERED if len(first.users) == 1 else None
        elif call.name != "weft::assume_replicated":
            return False
        axis = token_ops.get_token_axis(call.result)
        has_token_axis = axis == 0 or (axis is not None and role == Role.REDUCED)
        if (
            role
            and has_token_axis
            and is_gatherable(call.result)
            and not self._uses_storage(node, self.mutated_storages)
        ):
            self.flow.roles[node] = role
        return True

    @staticmethod
    def _is_sliced(gather: fx.Node) -> bool:
        return any(
            item.name == "aten::slice" for user in gather.users for item in get_op_calls(user) or ()
        )

    def _removes_padding(self, call: OpCall, gather: OpCall) -> bool:
        if call.name != "aten::slice":
            return False
        _, dim, start, end, step = call.arguments.values()
        if dim or start or step != 1 or end is None:
            return False
        return token_ops.is_statically_equal(
            get_shard_size(end, self.flow.tp_size), gather.args[0].shape[0]
        )

    def _assign_role(
        self,
        node: fx.Node,
        inputs: list[fx.Node],
        calls: list[OpCall] | None,
        are_inputs_replicated: bool,
    ) -> str | None:
        """Assign a role to a user of a shardable value, or return why it is unsupported."""
        flow, result = self.flow, get_fake_value(node)
        shardable = list(filter(flow.can_shard, inputs))
        name = calls[-1].name if calls else _get_display_name(node)
        if calls == [] and not get_tensors(result) and result is not None:
            flow.roles[node] = Role.SHAPE
            return None
        if any(self._uses_storage(item, self.mutated_storages) for item in (node, *shardable)):
            return "the value is mutated in place"
        if calls is None:
            return f"{name} is not known to process tokens independently"
        if name in _SINK_OPS and token_ops.get_token_axis(get_fake_value(inputs[0])) == 0:
            flow.roles[node] = _SINK_OPS[name]
            return None
        if calls:
            operands = [token_ops.get_per_token_operands(item) for item in calls]
            if any(item is None for item in operands):
                return f"{name} is not known to process tokens independently"
            per_token_ids = {id(x) for x in get_tensors(operands)}
            per_token = [item for item in inputs if id(get_fake_value(item)) in per_token_ids]
            role = Role.RESHAPE if all(map(token_ops.is_reshape, calls)) else Role.PER_TOKEN
        else:
            per_token = inputs[:1]
            is_item = node.target is operator.getitem and not isinstance(
                get_fake_value(inputs[0]), Tensor
            )
            role = Role.GETITEM if is_item else Role.RESHAPE
        if not are_inputs_replicated:
            return f"an operand of {name} may differ between ranks"
        if not set(shardable) <= set(per_token):
            return f"{name} reads every token of an operand"
        flow.roles[node], flow.per_token[node] = role, per_token
        return None


def is_gatherable(x: Any) -> bool:
    """Whether `x` is contiguous with no storage offset, like the result of a gather."""
    if not isinstance(x, Tensor) or not token_ops.is_statically_equal(x.storage_offset(), 0):
        return False
    expected_stride = 1
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if not (
            token_ops.is_statically_equal(size, 1)
            or token_ops.is_statically_equal(stride, expected_stride)
        ):
            return False
        expected_stride = expected_stride * size
    return True


def _get_display_name(node: fx.Node) -> str:
    """The op's name; for a functionalization wrapper, the wrapped op's."""
    ops = (item for item in (*node.args[:1], node.target) if isinstance(item, OpOverload))
    return next((get_op_name(op) for op in ops), getattr(node.target, "__name__", str(node.target)))
