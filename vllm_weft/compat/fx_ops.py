"""torch's private operator classes, and their names and schemas."""

from typing import Any

from torch import FunctionSchema
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "get_op_name",
    "get_overload_schemas",
    "get_schema",
]


def get_schema(op: OpOverload) -> FunctionSchema:
    return op._schema


def get_overload_schemas(packet: OpOverloadPacket) -> list[FunctionSchema]:
    return list(packet._schemas.values())


def get_op_name(target: Any) -> str:
    """`namespace::name` of an overload or a packet; empty for any other target."""
    return getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", "")
