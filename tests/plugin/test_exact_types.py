"""vLLM enables some of its own fusions by an exact type. No plugin subclass may disable one."""

import ast
import importlib
from pathlib import Path

import pytest
import torch
import vllm
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from tests.support.engine import SMALL_ENGINE
from tests.support.models import save_tiny_model
from vllm_weft import plugin
from vllm_weft.layers import rotary
from vllm_weft.ops.compare import assert_close
from vllm_weft.selection.features import resolve_plan


def parse_modules(package, words=("",)):
    for path in Path(package.__file__).parent.rglob("*.py"):
        text = path.read_text()
        if any(word in text for word in words):
            yield path, ast.parse(text)


def find_subclassed_names():
    """The vLLM classes from which any class of the plugin derives, read without importing it."""
    names = set()
    for _, module in parse_modules(importlib.import_module("vllm_weft")):
        imported = {
            alias.name
            for node in ast.walk(module)
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
            for alias in node.names
        }
        classes = (node for node in ast.walk(module) if isinstance(node, ast.ClassDef))
        names |= imported & {ast.unparse(base) for node in classes for base in node.bases}
    return names


def find_exact_checks(module, names):
    """The names that a comparison uses as a class, as a class's method, or as a class's name."""
    for comparison in ast.walk(module):
        if not isinstance(comparison, ast.Compare):
            continue
        operands = [comparison.left, *comparison.comparators]
        while operands:
            match operands.pop():
                case ast.Tuple(elements) | ast.List(elements) | ast.Set(elements):
                    operands += elements
                case ast.Name(name) | ast.Constant(str(name)) if name in names:
                    yield name
                case ast.Attribute(attr=name) if name in names:
                    yield name
                case ast.Attribute(ast.Name(name), method) if name in names:
                    yield f"{name}.{method}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("type(x) is A", ["A"]),
        ("x.__class__ not in (B, layers.A)", ["A"]),
        ("type(x).__name__ == 'A'", ["A"]),
        ("type(x).forward is A.forward", ["A.forward"]),
        ("isinstance(x, A) == True", []),
    ],
)
def test_the_scan_finds_each_form_of_check(source, expected):
    assert list(find_exact_checks(ast.parse(source), {"A"})) == expected


def test_vllm_checks_no_exact_type_that_a_subclass_changes():
    names = find_subclassed_names()
    assert {"MoERunner", "FlashAttentionImpl", "FlashAttentionBackend", "CudaPlatform"} <= names

    checks = {
        (name, path.name)
        for path, module in parse_modules(vllm, names)
        for name in find_exact_checks(module, names)
    }

    assert checks == {
        # These compare the class that a quantization config names, not the type of an instance.
        ("UnquantizedFusedMoEMethod", "quark.py"),
        ("UnquantizedFusedMoEMethod", "muse_moe_runner.py"),
        # For elastic expert parallelism, with which `int8_collectives` is off.
        ("CudaCommunicator", "stateless_coordinator.py"),
    }


@pytest.mark.parametrize(("passes", "num_calls"), [("+attention_prologue", 1), ("none", 0)])
def test_mrope_keeps_its_exact_type(tmp_path, monkeypatch, passes, num_calls):
    plugin.register()
    monkeypatch.setenv("VLLM_WEFT_PASSES", passes)
    model = str(save_tiny_model("qwen3", tmp_path))
    config = EngineArgs(model=model, **SMALL_ENGINE).create_engine_config()
    with set_current_vllm_config(config):
        rope = MRotaryEmbedding(16, 16, 64, 1e4, True, torch.float32, [4, 2, 2], True)
    rotary.bind_kernels([rope], resolve_plan(config))
    calls, rotate = [], rotary.rotated.overload
    monkeypatch.setattr(rotary.rotated, "overload", lambda *a: calls.append(a) or rotate(*a))
    arguments = torch.randint(64, (3, 5)), torch.randn(5, 64), torch.randn(5, 32)

    results = rope(*arguments)

    assert type(rope) is MRotaryEmbedding
    assert len(calls) == num_calls
    for actual, expected in zip(results, rope.forward_native(*arguments), strict=True):
        assert_close(actual, expected)
