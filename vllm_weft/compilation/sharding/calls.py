"""Lowers a node to ATen calls, so that the same rules apply to Dynamo and ATen graphs."""

from typing import Any

import torch
from torch import fx

from vllm_weft.compat.fx_ops import HigherOrderOperator, OpOverload, OpOverloadPacket, get_schema
from vllm_weft.compat.fx_tracing import TorchDispatchMode
from vllm_weft.compat.fx_values import is_data_access
from vllm_weft.compilation.graphs import get_fake_mode, get_fake_value
from vllm_weft.compilation.sharding.token_ops import OpCall, is_supported


class _UnsupportedOpError(Exception):
    """Stops recording at an unsupported op."""


class _Recorder(TorchDispatchMode):
    """Records the ATen calls of a torch function, without running mutating or unsupported ops."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[OpCall] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or get_schema(op).name.startswith("aten::sym_"):
            return op(*args, **kwargs)
        if not is_supported(op):
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            self.calls.append(OpCall(op, args, kwargs, None))
            raise _UnsupportedOpError
        result = args[0] if get_schema(op).is_mutable else op(*args, **kwargs)
        self.calls.append(OpCall(op, args, kwargs, result))
        return result


def get_op_calls(node: fx.Node) -> list[OpCall] | None:
    """The calls of `node`, up to the first unsupported op; None if they cannot be recorded.

    The list is empty for a node that only reads a shape or forwards a value.
    """
    target = node.target
    if target is torch.ops.aten.sym_size.int or is_data_access(node):
        return []
    args, kwargs = get_fake_value((node.args, node.kwargs))
    if isinstance(target, OpOverloadPacket) and target.overloads()[0] == "default":
        target = target if target.default.namespace == "aten" else target.default
    if isinstance(target, OpOverload):
        # vLLM replaces this overload with the functional one before it compiles.
        if get_schema(target).overload_name == "maybe_inplace":
            target = target.overloadpacket.default
        return [OpCall(target, args, kwargs, get_fake_value(node))]
    if isinstance(target, HigherOrderOperator) or node.op == "call_module":
        return None
    if node.op == "call_method":
        target, args = getattr(args[0], str(target)), args[1:]
    assert callable(target)
    try:
        with get_fake_mode(get_fake_value(node.all_input_nodes)), _Recorder() as recorder:
            target(*args, **kwargs)
    except _UnsupportedOpError:
        pass
    except Exception:
        # A Dynamo graph may call Python functions that do not accept fake tensors.
        return None
    return recorder.calls
