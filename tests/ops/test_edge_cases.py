"""Invalid arguments, extreme values and random shapes."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.conftest import DEVICE
from tests.ops.support import (
    DTYPES,
    assert_kernel_matches,
    build_arguments,
    implementations,
    run_kernel,
)
from vllm_weft.ops import OPS, attention_prologue, experts, norm_linear
from vllm_weft.ops.backends.triton import tiling
from vllm_weft.ops.backends.triton.config import SortConfig
from vllm_weft.ops.compare import assert_close
from vllm_weft.ops.samples import Inputs

deterministic = settings(max_examples=12, derandomize=True, deadline=None, database=None)
parametrize = pytest.mark.parametrize
IMPLEMENTATION_ARGNAMES = "op", "kernels", "device"


@parametrize(
    ("op", "name", "corrupt", "message"),
    [
        ("npu_add_rms_norm_bias", "x2", lambda x: x[:2], "x2 has shape"),
        ("npu_add_rms_norm_bias", "gamma", lambda x: x[1:], "gamma has shape"),
        ("rms_norm", "gamma", lambda x: x.to("meta"), "gamma is on meta"),
        ("rotary_embedding", "positions", lambda x: x[:2], "query has shape"),
        ("rotary_embedding", "positions", lambda x: x.float(), "must be int64"),
        ("rotary_embedding", "head_size", lambda x: 64, "at most head_size=64"),
        ("rotary_embedding", "key", lambda x: x[:, 1:], "key has shape"),
        ("mrope", "sections", lambda x: [16, 24, 25], "three that sum to 64"),
        ("mrope", "positions", lambda x: x[0], "positions has shape"),
        ("attention_prologue", "kv_cache", lambda x: x[..., 1:], "kv_cache has shape"),
        ("attention_prologue", "kv_cache", lambda x: x.to(torch.float8_e4m3fn), "needs key_scale"),
        ("attention_prologue", "slot_mapping", lambda x: x.repeat(2), "at most 3 integers"),
        ("attention_prologue", "slot_mapping", lambda x: x.byte(), "int32 or int64"),
        ("decode_attention", "block_table", lambda x: x.float(), "block_table must be int32"),
        ("paged_attention", "window", lambda x: -1, "window is -1"),
        ("norm_linear", "weight", lambda x: x[:, 1:], "expected \\[num_tokens, in_features\\]"),
        ("norm_linear", "activation", lambda x: "relu", "one of silu"),
        ("route", "top_k", lambda x: 129, "cannot select top_k=129 of 128"),
        ("experts", "w2", lambda x: x[1:], "w13 has shape"),
        ("decode_attention", "seq_lens", lambda x: x[1:], "seq_lens has shape"),
    ],
)
def test_invalid_argument_is_named_in_the_error(op, name, corrupt, message):
    arguments = build_arguments(OPS[op])
    arguments[name] = corrupt(arguments[name])
    with pytest.raises(ValueError, match=message):
        OPS[op].run_with(None, *arguments.values())


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("npu_add_rms_norm_bias"))
def test_norm_of_a_sum_that_overflows_fp16(op, kernels, device):
    x = torch.full((2, 64), 40000, dtype=torch.float16, device=device)
    y, rstd, _ = run_kernel(op, kernels, x, x, None)
    assert torch.equal(y, torch.ones_like(x))
    assert_close(rstd, torch.full_like(rstd, 1 / 80000))


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("add_rms_norm_"))
def test_rounding_matches_vllm(op, kernels, device):
    from vllm import ir

    x, residual, gamma, epsilon = build_arguments(op, device=device, dtype=torch.bfloat16).values()
    y, total = ir.ops.fused_add_rms_norm.impls["native"].impl_fn(x, residual, gamma, epsilon)
    run_kernel(op, kernels, x, residual, gamma, epsilon)
    assert torch.equal(residual, total)
    # Only the order of the variance's sum differs. Rounding elsewhere changes a fifth of them.
    assert (x != y).float().mean() < 0.002


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_norm_of_over_int32_max_elements():
    x = torch.empty(175000, 12288, dtype=torch.bfloat16, device="cuda").normal_()
    expected = OPS["rms_norm"].reference(x[-2:], None, 1e-6)
    assert_close(OPS["rms_norm"](x, None, 1e-6)[-2:], expected)


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("npu_add_rms_norm_bias"))
@deterministic
@given(
    num_tokens=st.integers(1, 9),
    hidden_size=st.integers(1, 3000),
    padding=st.integers(0, 9),
    dtype=st.sampled_from(DTYPES),
)
def test_norm_with_random_shapes(op, kernels, device, num_tokens, hidden_size, padding, dtype):
    inputs = Inputs(num_tokens, dtype, device)
    x = inputs.randn_per_token(hidden_size + padding)[:, padding:]
    assert_kernel_matches(
        op,
        kernels,
        (
            x,
            inputs.randn_per_token(hidden_size),
            inputs.norm_weight(hidden_size),
            inputs.randn(hidden_size),
        ),
    )


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("attention_prologue"))
@deterministic
@given(
    num_tokens=st.integers(1, 20),
    head_shape=st.tuples(
        st.integers(1, 9), st.integers(1, 5), st.sampled_from([64, 80, 96, 160, 256])
    ),
    rotary_divisor=st.sampled_from([1, 2, 4]),
    flags=st.fixed_dictionaries(
        dict.fromkeys(("norm", "is_neox", "head_major", "padded"), st.booleans())
    ),
)
def test_prologue_with_random_shapes(
    op, kernels, device, num_tokens, head_shape, rotary_divisor, flags
):
    sample = attention_prologue._make_sample(
        *head_shape, rotary_dim=head_shape[2] // rotary_divisor, **flags
    )
    assert_kernel_matches(op, kernels, sample(Inputs(num_tokens, torch.float32, device)))


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("norm_linear"))
@deterministic
@given(
    num_tokens=st.integers(1, 16),
    out_features=st.integers(1, 40),
    in_features=st.integers(1, 5000),
    gated=st.booleans(),
    add=st.booleans(),
)
def test_norm_linear_with_random_shapes(
    op, kernels, device, num_tokens, out_features, in_features, gated, add
):
    sample = norm_linear._make_sample(
        2 * out_features, in_features, "silu" if gated else None, norm=add, add=add
    )
    assert_kernel_matches(op, kernels, sample(Inputs(num_tokens, torch.float32, device)))


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("experts"))
@parametrize("num_tokens", [70, 1100])
def test_experts_with_several_tiles_per_expert(op, kernels, device, num_tokens, monkeypatch):
    # The sort also takes several blocks.
    monkeypatch.setattr(tiling, "get_sort_config", lambda: SortConfig(BLOCK_SIZE=512))
    sample = experts.make_experts_sample(2, 2, 288, 144, norm=True)
    assert_kernel_matches(op, kernels, sample(Inputs(num_tokens, torch.float16, device)))


# Below and above `get_max_decode_tokens`: Triton has separate kernels for each range.
EXPERT_TOKEN_COUNTS = 1, 3


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("experts"))
@parametrize("num_tokens", EXPERT_TOKEN_COUNTS)
@parametrize(
    ("gate", "up", "down", "expected"),
    [
        pytest.param(2.0**17, 2.0**-10, (0.25, 0.25), 64, id="gate overflows"),
        pytest.param(128, 128, (8, -7.5), 8192, id="each expert's output overflows"),
        pytest.param(256, 256, (2.0**-11, 2.0**-11), torch.inf, id="activation overflows"),
    ],
)
def test_fp16_experts_overflow(op, kernels, device, num_tokens, gate, up, down, expected):
    """Only the activation's output is held in fp16, as it is in vLLM."""
    x = torch.full((num_tokens, 16), 4.0)
    w13, w2 = torch.zeros(2, 32, 16), torch.zeros(2, 16, 16)
    w13[:, 0, 0], w13[:, 16, 0] = gate / 4, up / 4
    w2[:, :, 0] = torch.tensor(down)[:, None]
    x, w13, w2 = (tensor.to(device, torch.float16) for tensor in (x, w13, w2))
    topk_ids = torch.tensor([[0, 1]] * num_tokens, dtype=torch.int32, device=device)
    args = x, torch.ones_like(topk_ids, dtype=torch.float32), topk_ids, w13, w2
    for (out,) in (run_kernel(op, kernels, *args), op.reference(*args)):
        assert torch.equal(out, torch.full_like(x, expected))


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("norm_linear"))
def test_fp16_gate_overflows_and_product_does_not(op, kernels, device):
    x = torch.full((1, 1), 4.0, dtype=torch.float16, device=device)
    args = x, x.new_tensor([[2.0**15], [2.0**-12]]), None, "silu"
    assert run_kernel(op, kernels, *args)[0].item() == op.reference(*args)[0].item() == 128


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("experts"))
@parametrize("num_tokens", EXPERT_TOKEN_COUNTS)
@parametrize("name", ["topk_ids", "expert_map"])
def test_negative_int64_expert_adds_nothing(op, kernels, device, num_tokens, name):
    arguments = build_arguments(op, "expert map, padding", device, num_tokens)
    arguments[name] = arguments[name].long()
    arguments["topk_ids"][0, :2] = torch.tensor([1, 3])
    arguments[name].view(-1)[1] = 1 - 2**32  # Its low 32 bits are a valid index.
    assert_kernel_matches(op, kernels, tuple(arguments.values()))


@parametrize(("num_local_experts", "top_k", "intermediate_size"), [(0, 2, 8), (4, 0, 8), (4, 2, 0)])
def test_experts_with_empty_dimension_return_zeros(num_local_experts, top_k, intermediate_size):
    inputs = Inputs(3, torch.float32, DEVICE)
    x, w13 = inputs.randn_per_token(16), inputs.randn(num_local_experts, 2 * intermediate_size, 16)
    w2 = inputs.randn(num_local_experts, 16, intermediate_size)
    expert_map = torch.arange(4, device=inputs.device).clamp(max=num_local_experts - 1)
    (out,) = OPS["experts"](
        x, inputs.randn_per_token(top_k), inputs.randint(4, 3, top_k), w13, w2, "silu", expert_map
    )
    assert torch.equal(out, torch.zeros_like(x))


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("norm_linear"))
def test_gamma_of_lower_precision_runs_the_reference(op, kernels, device):
    arguments = build_arguments(op, "silu", device)
    arguments["gamma"] = arguments["gamma"].half()
    assert_kernel_matches(op, kernels, tuple(arguments.values()), expect_launch=False)


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("npu_add_rms_norm_bias"))
def test_norm_of_empty_rows(op, kernels, device):
    x = torch.empty(2, 0, device=device)
    for _, rstd, _ in (op(x, x, None), op.run_with(kernels, x, x, None)):
        assert rstd.isnan().all()


@parametrize(IMPLEMENTATION_ARGNAMES, implementations("decode_attention", "paged_attention"))
@parametrize("window", [2**32 + 1, sys.maxsize])
def test_window_larger_than_any_sequence(op, kernels, device, window):
    arguments = build_arguments(op, device=device, num_tokens=1) | {"window": window}
    assert_kernel_matches(op, kernels, tuple(arguments.values()))
