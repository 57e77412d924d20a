"""Machines, flags and models that must start, or stop with the cause."""

import os
import re
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from tests.support.engine import run_engine
from tests.support.models import save_tiny_model
from vllm_weft.compilation.fingerprint import compute_fingerprint
from vllm_weft.plugin.cpu import activation_ops
from vllm_weft.plugin.cpu.lora import WeftPunicaWrapper
from vllm_weft.plugin.cpu.startup_errors import explain_startup_errors
from vllm_weft.selection.compiler import get_missing_compiler_reason


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.matrix
def test_omp_proc_bind_leaves_the_engine_its_threads(tmp_path):
    model = save_tiny_model("qwen3", tmp_path)
    run = run_engine(model, lambda llm: None, env={"OMP_PROC_BIND": "true"}, enforce_eager=True)
    assert int(re.search(r"computes on (\d+) threads", run.log)[1]) > 1


def test_a_compiler_without_python_headers_counts_as_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert "Python.h" in get_missing_compiler_reason()
    (tmp_path / "Python.h").touch()
    assert get_missing_compiler_reason() is None


def test_the_compile_cache_key_has_the_instruction_set(monkeypatch):
    fingerprints = {compute_fingerprint()}
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    fingerprints.add(compute_fingerprint())
    capabilities = dict(torch.cpu.get_capabilities())
    capabilities["avx512_f"] = not capabilities.get("avx512_f")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert len(fingerprints | {compute_fingerprint()}) == 3


def test_an_unwritable_cache_names_its_variable(tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "home" / "vllm"))
    with pytest.raises(ValueError, match="Set VLLM_CACHE_ROOT"), explain_startup_errors(None):
        try:
            os.makedirs(tmp_path / "home" / "vllm" / "torch_compile_cache")
        except OSError as error:
            raise RuntimeError("the backend failed") from error


def test_a_missing_native_kernel_is_named():
    model_config = SimpleNamespace(architecture="Example")
    with (
        pytest.raises(ValueError, match=r"Example, which needs .*_C\.absent_kernel"),
        explain_startup_errors(model_config),
    ):
        _ = torch.ops._C.absent_kernel


@pytest.mark.parametrize(
    ("name", "reference"),
    [("gelu_new", "gelu_new"), ("gelu_fast", "gelu_fast"), ("gelu_quick", "quick_gelu")],
)
def test_activation_ops_match_transformers(name, reference):
    from transformers.activations import ACT2FN

    x, out = torch.randn(5, 7), torch.empty(5, 7)
    getattr(activation_ops, name)(out, x)
    torch.testing.assert_close(out, ACT2FN[reference](x))


@pytest.mark.parametrize("is_prefill", [False, True])
def test_lora_by_request_matches_lora_by_token(is_prefill):
    adapter_ids = [5, 5, 5, 0, 0, 9, 5, 9, 9]
    x, base = torch.randn(len(adapter_ids), 12), torch.randn(len(adapter_ids), 10)
    lora_a = [torch.randn(2, 1, 4, 12) for _ in range(2)]
    lora_b = [torch.randn(2, 1, size, 4) for size in (7, 3)]
    outputs = []
    for wrapper_class in (WeftPunicaWrapper, PunicaWrapperCPU):
        wrapper, y = wrapper_class(16, 8, "cpu"), base.clone()
        wrapper.update_metadata(LoRAMapping(adapter_ids, [5, 0, 9], is_prefill), [9, 5], 3, 100)
        wrapper.add_lora_linear(y, x, lora_a, lora_b, 0.5, (7, 3))
        outputs.append(y)

    torch.testing.assert_close(*outputs)
    assert (outputs[0] == base).all(1).tolist() == [not adapter_id for adapter_id in adapter_ids]
