"""Which GPU kernels are candidates, and the guards that no setting lifts."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from vllm.config import CUDAGraphMode, LoRAConfig
from vllm.config.kernel import IrOpPriorityConfig

from tests.support.config import create_cuda_config
from tests.support.models import save_tiny_model
from vllm_weft import settings
from vllm_weft.compilation.base import Tokens
from vllm_weft.compilation.pipeline import Pipeline
from vllm_weft.compilation.session import Session
from vllm_weft.layers import ir_providers
from vllm_weft.selection.feature import Kind
from vllm_weft.selection.features import FEATURES, list_features, resolve_plan
from vllm_weft.selection.plan import KernelPlan, ShapePlan

PROLOGUE = "attention_prologue"
KERNEL_PASSES = {
    PROLOGUE,
    "decode_attention",
    "expert_sum_norm",
    "few_token_linear",
    "moe_decode",
    "moe_prefill",
    "norm_fp8",
}
IR_OPS = {"rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only"}
ALL_FORCED = ",".join(f"+{name}" for name in KERNEL_PASSES)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model("qwen3_moe", tmp_path_factory.mktemp("model"))


def get_disabled_reasons(config):
    plan, pipeline = resolve_plan(config).selections, Pipeline(config)
    assert pipeline.selections == {
        feature.name: plan[feature.name] for feature in list_features(Kind.PASS)
    }
    return {name: plan[name] for name in KERNEL_PASSES if isinstance(plan[name], str)}


def get_provided_ops(config):
    priority = ir_providers.prioritize_provider(IrOpPriorityConfig.with_default(["native"]), config)
    return {name for name in IR_OPS if ir_providers.PROVIDER in getattr(priority, name)}


def test_every_kernel_that_applies_is_a_candidate_on_any_gpu(model, monkeypatch):
    config = create_cuda_config(model, monkeypatch)

    assert get_disabled_reasons(config) == {"norm_fp8": "the model is not quantized"}
    assert get_provided_ops(config) == IR_OPS - {"rms_norm"}


def test_no_pass_setting_turns_a_provider_off_and_a_backend_forces_it(model, monkeypatch):
    config = create_cuda_config(model, monkeypatch)
    monkeypatch.setenv(settings.PASSES.name, "none")
    monkeypatch.setenv(settings.BACKEND.name, "rms_norm=triton")

    assert get_disabled_reasons(config).keys() == KERNEL_PASSES
    assert get_provided_ops(config) == IR_OPS
    assert [feature.name for feature in FEATURES.values() if feature.is_forced()] == ["rms_norm"]


@pytest.mark.parametrize("passes", ["", ALL_FORCED])
def test_lora_disables_every_kernel_but_the_prologue(model, monkeypatch, passes):
    config = create_cuda_config(model, monkeypatch)
    config.lora_config, config.quant_config = LoRAConfig(), object()
    monkeypatch.setenv(settings.PASSES.name, passes)

    expected = dict.fromkeys(KERNEL_PASSES - {PROLOGUE}, "LoRA needs vLLM's own kernels")
    assert get_disabled_reasons(config) == expected


@pytest.mark.parametrize("passes", ["", ALL_FORCED])
def test_batch_invariance_disables_every_kernel(model, monkeypatch, passes):
    config = create_cuda_config(model, monkeypatch)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv(settings.PASSES.name, passes)
    assert not get_provided_ops(config)
    config.quant_config = object()

    expected = dict.fromkeys(KERNEL_PASSES, "batch-invariant mode needs vLLM's own kernels")
    assert get_disabled_reasons(config) == expected


@pytest.mark.parametrize(
    ("cudagraph_mode", "expected"),
    [
        (CUDAGraphMode.NONE, {"decode_attention", "few_token_linear"}),
        (CUDAGraphMode.PIECEWISE, {"decode_attention"}),
    ],
)
def test_small_batch_kernels_need_cuda_graphs(model, monkeypatch, cudagraph_mode, expected):
    config = create_cuda_config(model, monkeypatch)
    config.compilation_config.cudagraph_mode = cudagraph_mode

    reasons = get_disabled_reasons(config)

    assert {name for name, reason in reasons.items() if "CUDA graphs" in reason} == expected


def test_reference_backend_disables_every_kernel(model, monkeypatch):
    config = create_cuda_config(model, monkeypatch)
    config.quant_config = object()
    monkeypatch.setenv(settings.BACKEND.name, "reference")

    reasons = get_disabled_reasons(config)

    assert {name for name in reasons if "runs on its reference" in reasons[name]} == KERNEL_PASSES


def test_context_parallelism_disables_the_prologue(model, monkeypatch):
    config = create_cuda_config(model, monkeypatch)
    config.parallel_config.decode_context_parallel_size = 2

    assert get_disabled_reasons(config)[PROLOGUE] == "context parallelism is not supported"


def test_uncompiled_model_keeps_only_layer_kernels(model, monkeypatch):
    config = create_cuda_config(model, monkeypatch, enforce_eager=True)

    assert get_disabled_reasons(config).keys() == KERNEL_PASSES - {
        x.name for x in list_features(Kind.LAYER)
    }
    assert get_provided_ops(config) == IR_OPS


def test_provider_runs_only_for_the_shapes_and_ranges_of_the_plan(model, monkeypatch):
    session = Session(Pipeline(create_cuda_config(model, monkeypatch)))
    names = [feature.name for feature in list_features(Kind.PROVIDER)]
    shapes = {"a norm of size 8": ShapePlan(Tokens(1, 16)), "a norm of size 9": ShapePlan("slower")}
    monkeypatch.setattr(ir_providers, "_ranges", {})
    with FakeTensorMode():
        fake = torch.empty(4, 8, device="cuda")

    def is_selected(x):
        return ir_providers._supports_add_norm(x, x, None, 1e-6)

    assert not is_selected(torch.empty(1, 8))
    ir_providers.bind_kernels(
        KernelPlan(dict.fromkeys(names, Tokens()), dict.fromkeys(names, shapes))
    )
    sizes = (16, 8), (17, 8), (1, 9), (1, 10)
    assert [is_selected(torch.empty(size)) for size in sizes] == [True, False, False, False]
    for tokens, expected in ((Tokens(9, 16), True), (Tokens(9, 17), False)):
        with session.compile_subgraph(torch.fx.symbolic_trace(lambda x: x), tokens):
            assert is_selected(fake) == expected
            assert not ir_providers._supports_rms_norm(fake, None, 1e-6)
    assert not is_selected(fake)
