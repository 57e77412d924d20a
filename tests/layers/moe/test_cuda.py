"""The CUDA MoE layer, built by vLLM's factory and run on CPU tensors."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear

from tests.conftest import HAS_GPU
from tests.support.config import create_cuda_config
from tests.support.models import save_tiny_model
from vllm_weft import settings
from vllm_weft.compilation.base import Outcome, Tokens
from vllm_weft.compilation.passes.expert_sum_norm import ExpertSumNorm
from vllm_weft.compilation.pipeline import Pipeline
from vllm_weft.compilation.session import Session
from vllm_weft.layers.moe import cuda, support
from vllm_weft.layers.records import create_layer_records
from vllm_weft.ops.compare import assert_close
from vllm_weft.ops.experts import experts
from vllm_weft.ops.rms_norm import npu_add_rms_norm_bias
from vllm_weft.ops.route import route
from vllm_weft.selection.feature import LoadedModel
from vllm_weft.selection.features import experts as features
from vllm_weft.selection.features import resolve_plan
from vllm_weft.selection.plan import ShapePlan

pytestmark = pytest.mark.skipif(HAS_GPU, reason="tests/gpu runs this layer on the GPU")
HIDDEN_SIZE, MAX_TOKENS, DTYPE = 16, 64, torch.bfloat16
UnquantizedMethod = unquantized_fused_moe_method.UnquantizedFusedMoEMethod


class CustomRouter(FusedTopKRouter):
    def select_experts(self, hidden_states, router_logits, *_, **__):
        return route(router_logits, self.top_k)


class CustomExperts(RoutedExperts):
    def forward_modular(self, *args, **kwargs):
        return super().forward_modular(*args, **kwargs)


def compute_experts(layer, x, topk_weights, topk_ids, **_):
    return experts(x, topk_weights, topk_ids, layer.w13_weight, layer.w2_weight, "silu")[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model("qwen3_moe", tmp_path_factory.mktemp("model"))


@pytest.fixture
def config(model, monkeypatch):
    """CUDA graphs replay up to 16 tokens. Prefill needs 16 tokens an expert, or 4 outside them."""
    limits = {"max_model_len": MAX_TOKENS, "max_num_batched_tokens": MAX_TOKENS}
    config = create_cuda_config(model, monkeypatch, dtype="bfloat16", **limits)
    monkeypatch.setattr(features, "PREFILL_MIN_TOKENS_PER_EXPERT", 16)
    monkeypatch.setattr(features, "PREFILL_MIN_TOKENS_PER_EXPERT_UNCAPTURED", 4)
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(rank_in_group=0, world_size=1))
    monkeypatch.delitem(op_registry_oot, "UnquantizedFusedMoEMethod")
    monkeypatch.delitem(op_registry_oot, "MoERunner")
    with mock.patch.dict(op_registry_oot), set_current_vllm_config(config), torch.no_grad():
        cuda.register_layers()
        with override_forward_context(create_forward_context(None, config)):
            yield config


@pytest.fixture
def spies(monkeypatch):
    """`weft` records the calls of `weft.experts`, and `vllm` replaces vLLM's CUDA kernels."""
    spies = SimpleNamespace(weft=mock.Mock(wraps=experts), vllm=mock.Mock(wraps=compute_experts))
    monkeypatch.setattr(cuda, "experts", SimpleNamespace(bind_lazily=lambda: spies.weft))
    monkeypatch.setattr(UnquantizedMethod, "apply", spies.vllm)
    monkeypatch.setattr(UnquantizedMethod, "is_monolithic", False)
    monkeypatch.setattr(FusedTopKRouter, "select_experts", CustomRouter.select_experts)
    return spies


@pytest.fixture
def create_layer(config, monkeypatch):
    def create(num_experts=12, top_k=2, backend="TRITON", gate_bias=False, bind=True, **options):
        monkeypatch.setattr(
            unquantized_fused_moe_method,
            "select_unquantized_moe_backend",
            lambda moe_config: (UnquantizedMoeBackend[backend], None),
        )
        gate = ReplicatedLinear(HIDDEN_SIZE, num_experts, gate_bias, params_dtype=DTYPE)
        gate.cpu_linear = torch.nn.functional.linear
        defaults = {
            "router": FusedTopKRouter(top_k, num_experts),
            "gate": gate,
            "prefix": f"layers.{len(config.compilation_config.static_forward_context)}.experts",
            "params_dtype": DTYPE,
            "dp_size": 1,
            "pcp_size": 1,
        }
        layer = FusedMoEFactory(num_experts, top_k, HIDDEN_SIZE, 32, **defaults | options)
        for parameter in layer.parameters():
            parameter.normal_(std=0.3)
        layer.selections = layer.select_kernels(config, plan := resolve_plan(config))
        if bind:
            layer.bind_kernels(config, plan)
        return layer

    return create


def create_records(config):
    return list(create_layer_records(LoadedModel(config, []), resolve_plan(config)))


def create_input(num_tokens):
    return torch.randn(num_tokens, HIDDEN_SIZE, dtype=DTYPE)


def compute_expected(layer, x):
    return compute_experts(layer.routed_experts, x, *route(layer.gate(x)[0], layer.router.top_k))


def get_token_counts(spy):
    """vLLM passes `x` by keyword."""
    return [len(call.kwargs.get("x", *call.args[:1])) for call in spy.call_args_list]


def get_reported_ranges(records):
    return {record["pass"]: record["range"] for record in records if record["rewrites"]}


def expand_ranges(ranges):
    return [n for start, end in ranges.values() for n in range(start, end + 1)]


@pytest.mark.parametrize(
    ("num_experts", "top_k", "ranges", "expected"),
    [
        (12, 2, "", {"moe_decode": [1, 3], "moe_prefill": [24, 64]}),
        (4, 2, "", {"moe_decode": [1, 1], "moe_prefill": [17, 64]}),
        (2, 2, "", {"moe_decode": [1, 1], "moe_prefill": [16, 64]}),
        (40, 2, "", {"moe_decode": [1, 8]}),
        (12, 2, "moe_decode=2-6,moe_prefill=9-40", {"moe_decode": [2, 3], "moe_prefill": [24, 40]}),
        (12, 2, "moe_decode=4-8", {"moe_prefill": [24, 64]}),
    ],
)
def test_reported_range_equals_launch_range(
    config, create_layer, spies, monkeypatch, num_experts, top_k, ranges, expected
):
    monkeypatch.setenv(settings.RANGES.name, ranges)
    layer = create_layer(num_experts, top_k)

    for x in map(create_input, range(1, MAX_TOKENS + 1)):
        assert_close(layer(x, x), compute_expected(layer, x))

    assert get_reported_ranges(create_records(config)) == expected
    assert get_token_counts(spies.weft) == expand_ranges(expected)


@pytest.mark.parametrize(
    ("gate_bias", "ranges", "expected"),
    [(False, "", [24, 64]), (False, "moe_prefill=30-40", [30, 40]), (True, "", None)],
)
def test_reported_expert_sum_norm_range_equals_launch_range(
    config, create_layer, spies, monkeypatch, gate_bias, ranges, expected
):
    monkeypatch.setenv(settings.RANGES.name, ranges)
    layer, compile_range = create_layer(gate_bias=gate_bias), Tokens(9, MAX_TOKENS)
    session = Session(Pipeline(config, [ExpertSumNorm]))
    session.range_outcomes[compile_range] = {ExpertSumNorm.name: Outcome(rewrites=1)}

    for x in map(create_input, range(9, MAX_TOKENS + 1)):
        actual = layer.forward_with_norm(x, layer.gate(x)[0], x, None, 1e-6)
        output, _, residual = npu_add_rms_norm_bias(compute_expected(layer, x), x, None, None, 1e-6)
        assert_close(actual[0], output)
        assert_close(actual[1], residual)

    records = session.create_records()
    reported = get_reported_ranges(records)
    fused = [len(call.args[0]) for call in spies.weft.call_args_list if len(call.args) > 9]
    assert reported.get(ExpertSumNorm.name) == expected
    assert fused == expand_ranges(reported)
    assert expand_ranges(dict(enumerate(r["range"] for r in records))) == list(range(9, 65))


@pytest.mark.parametrize("name", ["capture_fn", "_routing_replay_out"])
def test_bound_layer_calls_a_router_that_records(create_layer, spies, monkeypatch, name):
    layer, x = create_layer(), create_input(1)
    select_experts = mock.Mock(wraps=layer.router.select_experts)
    monkeypatch.setattr(layer.router, "select_experts", select_experts)
    layer(x, x)
    assert not select_experts.called

    monkeypatch.setattr(layer.router, name, mock.Mock())

    assert_close(layer(x, x), compute_expected(layer, x))
    assert (select_experts.call_count, spies.weft.call_count) == (1, 2)


def test_each_layer_shape_gets_a_record(config, create_layer):
    for options in ({}, {}, {"num_experts": 40}, {"has_bias": True}):
        create_layer(bind=False, **options)

    records = [r for r in create_records(config) if r["pass"].startswith("moe")]

    unsupported = {"experts with biases are not supported": 1}
    too_large = {"it runs for 80 or more tokens, which max_num_batched_tokens=64 leaves out": 1}
    assert [(r["pass"], r["range"], r["rewrites"], r["left_alone"]) for r in records] == [
        ("moe_decode", [1, 3], 2, unsupported),
        ("moe_decode", [1, 8], 1, {}),
        ("moe_prefill", [24, 64], 2, unsupported | too_large),
    ]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"routed_experts_cls": CustomExperts}, "CustomExperts overrides forward_modular"),
        ({"backend": "BATCHED_TRITON"}, "layout of the BATCHED_TRITON MoE backend"),
        ({"apply_router_weight_on_input": True}, "apply_router_weight_on_input=True"),
        ({"has_bias": True}, "biases"),
        ({"activation": "swigluoai"}, "activation=swigluoai"),
        ({"swiglu_limit": 7.0}, "swiglu_limit=7.0"),
    ],
)
def test_unsupported_layer_keeps_vllms_class(create_layer, options, reason):
    layer = create_layer(**options)

    assert type(layer) is MoERunner
    assert [reason in selection for selection in layer.selections.values()] == [True] * 3


def test_quant_method_of_another_plugin_is_unsupported(create_layer):
    op_registry_oot["UnquantizedFusedMoEMethod"] = type("OtherMethod", (UnquantizedMethod,), {})

    selections = create_layer().selections

    assert set(selections.values()) == {"quant_method=OtherMethod is not supported"}


def test_unsupported_config_is_named(config, create_layer):
    layer, kernel_plan = create_layer(), resolve_plan(config)
    moe_config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config

    for owner, name, value, reason in [
        (moe_config, "in_dtype", torch.float32, "dtype=torch.float32"),
        (parallel, "dp_size", 2, "data_parallel_size=2"),
        (parallel, "pcp_size", 2, "prefill_context_parallel_size=2"),
        (parallel, "sp_size", 2, "is_sequence_parallel=True"),
        (layer, "enable_dbo", True, "enable_dbo=True"),
        (type(parallel), "use_all2all_kernels", True, "use_all2all_kernels=True"),
        (parallel, "enable_eplb", True, "enable_eplb=True"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, value)
            selections = layer.select_kernels(config, kernel_plan)
        assert set(selections.values()) == {f"{reason} is not supported"}


def test_prefill_does_not_support_expert_parallelism(config, create_layer):
    layer = create_layer()
    layer.moe_config.moe_parallel_config.use_ep = True

    selections = layer.select_kernels(config, resolve_plan(config))

    assert selections["moe_decode"] == Tokens(1, 3)
    assert "expert_parallel" in selections["moe_prefill"]


def test_layer_launches_where_the_plan_has_its_shape(config, create_layer, spies):
    layer, other = create_layer(bind=False), create_layer(num_experts=8, bind=False)
    ranges = {"moe_decode": Tokens(2, 2), "moe_prefill": Tokens(40, 41)}
    shapes = {name: {layer.shape: ShapePlan(tokens)} for name, tokens in ranges.items()}
    x = create_input(2)
    layer(x, x)
    assert not spies.weft.called

    for runner in (layer, other):
        runner.bind_kernels(config, replace(resolve_plan(config), shapes=shapes))
    for x in map(create_input, range(1, MAX_TOKENS + 1)):
        assert_close(layer(x, x), compute_expected(layer, x))

    # The first large batch also runs vLLM's kernels, which size their workspace.
    assert get_token_counts(spies.weft) == [2, 40, 41]
    assert type(other) is MoERunner


@pytest.mark.parametrize(("backend", "num_calls"), [("TRITON", 1), ("FLASHINFER_CUTEDSL", 2)])
def test_vllm_kernels_run_at_warm_up_and_autotuning(
    create_layer, spies, monkeypatch, backend, num_calls
):
    layer, x = create_layer(backend=backend), create_input(MAX_TOKENS)

    for is_autotuning in (False, False, True):
        monkeypatch.setattr(cuda, "is_flashinfer_autotuning", lambda v=is_autotuning: v)
        layer(x, x)

    assert get_token_counts(spies.vllm) == [23] * num_calls
    assert spies.weft.call_args.args[7:] == support.W13_LAYOUTS[backend]


@pytest.mark.parametrize("is_overlapped", [False, True])
def test_shared_experts_and_custom_router(create_layer, spies, is_overlapped):
    shared = torch.nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE, dtype=DTYPE)
    layer, x = create_layer(shared_experts=shared, router=CustomRouter(2, 12)), create_input(2)
    layer.shared_experts.maybe_forward_async = lambda _: is_overlapped
    layer.shared_experts.wait = wait = mock.Mock()

    assert_close(layer(x, x), compute_expected(layer, x) + shared(x))
    assert (spies.weft.call_count, wait.called) == (1, is_overlapped)


def test_changes_after_construction_fall_back_to_vllm(create_layer):
    layer, x = create_layer(), create_input(1)
    hooked_kernel = SimpleNamespace(fused_experts=SimpleNamespace(post_gemm2_hook=print))
    assert layer.can_use_fast_path(x)

    for owner, name, value in [
        (layer.moe_config, "should_defer_moe_finalize", lambda num_tokens: True),
        (layer.routed_experts.quant_method, "moe_kernel", hooked_kernel),
    ]:
        with mock.patch.object(owner, name, value):
            assert not layer.can_use_fast_path(x)
    del layer.routed_experts.quant_method.unquantized_backend
    assert not layer.can_use_fast_path(x)
