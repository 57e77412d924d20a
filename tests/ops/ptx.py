"""Finds what a kernel's PTX does before its PDL wait, while its predecessor may still run."""

import re
from collections import defaultdict
from typing import NamedTuple

_REGISTER = re.compile(r"%\w+")
_STATEMENT = re.compile(r"([$\w]+):(?!:)|(@!?%?\w+\s+)?([a-z][\w.:]*)([^;]*);")
_MEMORY_OPS = ("ld", "ldu", "st", "atom", "red", "cp", "prefetch", "tensormap", "multimem")


class Instruction(NamedTuple):
    # A label's is "label".
    opcode: str
    operands: str
    is_predicated: bool = False


class EarlyAccesses(NamedTuple):
    """Of the paths from a kernel's entry that have not passed `griddepcontrol.wait`."""

    # The indices of the pointer parameters that are read.
    reads: set[int]
    # The opcodes that write global memory.
    writes: set[str]
    triggers_successor: bool
    exits: bool


def _parse_instructions(ptx):
    body = re.sub(r"//.*|^\s*\.(loc|reg|param|pragma)\b.*", "", ptx, flags=re.MULTILINE)
    body = body[body.index("{", body.index(".entry")) :].partition(".section")[0]
    return [
        Instruction("label", label) if label else Instruction(opcode, operands.strip(), bool(guard))
        for label, guard, opcode, operands in _STATEMENT.findall(body)
    ]


def _walk_to_wait(instructions):
    """The instructions that can run before the wait."""
    labels = defaultdict(list)  # Inline assembly repeats its labels.
    for index, (opcode, operands, _) in enumerate(instructions):
        if opcode == "label":
            labels[operands].append(index)
    pending, visited = [0], set()
    while pending:
        if (index := pending.pop()) in visited:
            continue
        visited.add(index)
        opcode, operands, is_predicated = instructions[index]
        yield instructions[index]
        name = opcode.partition(".")[0]
        assert name != "brx", "indirect branches are not followed"
        if name == "bra":
            pending += labels[operands]
        ends_path = name in ("bra", "ret", "exit", "trap") or opcode == "griddepcontrol.wait"
        if is_predicated or not ends_path:
            pending.append(index + 1)


def _find_parameters(address, definitions):
    """The indices of the parameters from which `address` is computed, other than by a load."""
    pending, visited, indices = [address], set(), set()
    while pending:
        operands = pending.pop()
        indices.update(map(int, re.findall(r"_param_(\d+)", operands)))
        for register in set(_REGISTER.findall(operands)) - visited:
            visited.add(register)
            pending += definitions[register]
    return indices


def find_early_accesses(ptx):
    instructions = list(_walk_to_wait(_parse_instructions(ptx)))
    declarations = re.findall(r"\.param (.*)_param_(\d+)", ptx)
    pointers = {int(index) for kind, index in declarations if ".ptr" in kind or ".b8" in kind}
    definitions = defaultdict(list)
    for opcode, operands, _ in instructions:
        if "[" not in operands or opcode.startswith("ld.param"):
            target, _, sources = operands.partition("}," if operands.startswith("{") else ",")
            for register in _REGISTER.findall(target):
                definitions[register].append(sources)
    reads, writes = set(), set()
    for opcode, operands, _ in instructions:
        name, *modifiers = re.split(r"[.:]+", opcode)
        spaces = [
            modifier for modifier in modifiers if modifier in ("global", "shared", "param", "local")
        ]
        if name not in _MEMORY_OPS or "[" not in operands or (spaces and "global" not in spaces):
            continue
        # A copy names its destination first.
        if name in ("ld", "ldu", "prefetch") or (name == "cp" and spaces[:1] == ["shared"]):
            address = re.findall(r"\[(.*?)\]", operands)[name == "cp"]
            parameters = _find_parameters(address, definitions) & pointers
            assert parameters, f"no parameter is found for {opcode} {operands}"
            reads |= parameters
        else:
            writes.add(opcode)
    opcodes = {instruction.opcode for instruction in instructions}
    triggers_successor = "griddepcontrol.launch_dependents" in opcodes
    return EarlyAccesses(reads, writes, triggers_successor, bool(opcodes & {"ret", "exit"}))
