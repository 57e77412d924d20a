"""The weight formats against other libraries' definitions, and their kernels against fp64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape, scaled_dequantize

from tests.ops.support import DTYPES, assert_kernel_matches, implementations, run_kernel
from vllm_weft.ops import OPS
from vllm_weft.ops.weight_format import (
    FP8_BLOCK,
    FP8_CHANNEL,
    MXFP4,
    PackedWeight,
    WeightFormat,
    quantize_weight,
)

FORMATS = {"FP8 by block": FP8_BLOCK, "FP8 by channel": FP8_CHANNEL, "MXFP4": MXFP4}
each_format = pytest.mark.parametrize("weight_format", FORMATS.values(), ids=FORMATS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_linear, each_experts = (
    pytest.mark.parametrize(("op", "kernels", "device"), implementations(name))
    for name in ("quantized_linear", "quantized_experts")
)
random_formats = st.sampled_from([*FORMATS.values(), WeightFormat(torch.float8_e4m3fn, 32, 32)])
deterministic = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def create_wide_range_weight(weight_format, *shape, device):
    """Scales that span six orders of magnitude, and two columns that take their blocks' range."""
    matrix = torch.randn(shape, device=device)
    matrix[..., [3, 200]] *= 1000
    weight = quantize_weight(matrix / 1000, weight_format)
    exponents = torch.randint_like(weight.scale, 21)
    if weight_format == MXFP4:
        return weight._replace(scale=weight.scale - exponents)
    return weight._replace(scale=weight.scale * 0.5**exponents)


def create_outlier_activations(num_tokens, size, dtype, device):
    x = torch.randn(num_tokens, size, device=device)
    x[:, [5, 130]] *= 1000
    return x.to(dtype)


def test_fp8_blocks_equal_vllms():
    weight = quantize_weight(torch.randn(256, 384), FP8_BLOCK)
    expected = scaled_dequantize(weight.values, weight.scale, GroupShape(128, 128))

    assert torch.equal(weight.dequantize(), expected)


def test_mxfp4_equals_transformers():
    blocks = torch.randint(256, (2, 5, 3, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (2, 5, 3), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT

    assert torch.equal(PackedWeight(blocks.flatten(2), scales, None, 1, 32).dequantize(), expected)


@pytest.mark.parametrize(
    ("weight_format", "max_error"), [(FP8_BLOCK, 0.03), (FP8_CHANNEL, 0.03), (MXFP4, 0.13)]
)
def test_quantization_round_trip(weight_format, max_error):
    matrix = torch.randn(2, 130, 160)
    error = quantize_weight(matrix, weight_format).dequantize() - matrix

    assert error.norm() < max_error * matrix.norm()


@each_linear
@each_format
@pytest.mark.parametrize("batch_size", [1, 2, 256])
def test_every_element_decodes_exactly(op, kernels, device, weight_format, batch_size):
    """Subnormals included, in every column of a vector."""
    codes = torch.arange(256, device=device)
    values = (codes[:, None] + codes[:32]).to(torch.uint8).view(weight_format.dtype)
    if weight_format != MXFP4:
        values = values.float().nan_to_num(0).to(values.dtype)
    in_features = 32 * weight_format.pack_factor
    weight = quantize_weight(torch.ones(256, in_features, device=device), weight_format)
    weight = weight._replace(values=values)

    rows = torch.eye(in_features, device=device).split(batch_size)
    actual = torch.cat([run_kernel(op, kernels, x, *weight) for x in rows])

    assert torch.equal(actual.T, weight.dequantize())


@each_linear
@each_format
@each_dtype
@pytest.mark.parametrize("num_tokens", [1, 3, 40])
def test_linear_with_outliers_and_wide_scales(
    op, kernels, device, weight_format, dtype, num_tokens
):
    """Each output has its own bound, so that large rows hide no error in small ones."""
    weight = create_wide_range_weight(weight_format, 1100, 512, device=device)
    x, matrix = create_outlier_activations(num_tokens, 512, dtype, device), weight.dequantize()

    actual = run_kernel(op, kernels, x, *weight).double()

    expected, info = x.double() @ matrix.double().T, torch.finfo(dtype)
    # The bound for an fp32 sum of 512 terms in any order.
    summation_error = 512 * 2.0**-24 * (x.double().abs() @ matrix.double().abs().T)
    rounding_error = info.eps / 2 * expected.abs().clamp(min=info.smallest_normal)
    assert ((actual - expected).abs() <= summation_error + rounding_error).all()


@each_experts
@each_format
@pytest.mark.parametrize("num_tokens", [1, 3, 40])
def test_experts_with_outliers_and_wide_scales(op, kernels, device, weight_format, num_tokens):
    w13 = create_wide_range_weight(weight_format, 4, 512, 384, device=device)
    w2 = create_wide_range_weight(weight_format, 4, 384, 256, device=device)
    x = create_outlier_activations(num_tokens, 384, torch.float32, device)
    topk_weights, topk_ids = torch.rand(num_tokens, 4, device=device).topk(2)

    actual = run_kernel(op, kernels, x, topk_weights, topk_ids, *w13[:3], *w2).double()

    def compute_output(x, w13, w2, activation):
        gate, up = torch.einsum("tkoi,ti->tko", w13[topk_ids].double(), x.double()).chunk(2, -1)
        intermediate = activation(gate) * up * topk_weights[..., None]
        return torch.einsum("tkoi,tki->to", w2[topk_ids].double(), intermediate)

    tensors = x, w13.dequantize(), w2.dequantize()
    expected = compute_output(*tensors, torch.nn.functional.silu)
    assert ((actual - expected).abs() <= 2.0**-18 * compute_output(*map(abs, tensors), abs)).all()


@each_linear
@deterministic
@given(
    st.integers(1, 40),
    st.integers(1, 300),
    st.integers(1, 40),
    random_formats,
    st.sampled_from(DTYPES),
)
def test_linear_with_random_shapes(
    op, kernels, device, num_tokens, out_features, num_vectors, weight_format, dtype
):
    torch.manual_seed(0)
    x = torch.randn(num_tokens, 16 * num_vectors, dtype=dtype, device=device)
    weight = quantize_weight(torch.randn(out_features, x.shape[1], device=device), weight_format)
    assert_kernel_matches(
        op, kernels, (x, *weight._replace(bias=x.new_empty(out_features).normal_()))
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale": None}, "weight without weight_scale must be torch.float32"),
        ({"scale": torch.ones(1, 1).half()}, "weight_scale must be torch.float32"),
        ({"values": torch.ones(4, 32)}, "must be float8_e4m3fn or uint8"),
        ({"block_n": 2}, r"weight_scale has shape \[1, 1\]; expected \[2, 1\]"),
        ({"block_n": 0}, "block_n=0"),
        ({"block_k": -16}, "block_k=-16"),
    ],
)
def test_invalid_weight_is_an_error(changes, message):
    weight = quantize_weight(torch.ones(4, 32), FP8_BLOCK)._replace(**changes)
    with pytest.raises(ValueError, match=message):
        OPS["quantized_linear"](torch.ones(1, 32), *weight)


@pytest.mark.parametrize(
    ("in_features", "block_n", "block_k"), [(40, 1, 0), (48, 3, 16), (48, 1, 24)]
)
def test_unaligned_blocks_run_the_reference(in_features, block_n, block_k):
    op, x = OPS["quantized_linear"], torch.randn(2, in_features)
    weight_format = WeightFormat(torch.float8_e4m3fn, block_n, block_k)
    weight = quantize_weight(torch.randn(7, in_features), weight_format)

    assert op.check(x, *weight)
    assert torch.equal(op(x, *weight), op.reference(x, *weight))
