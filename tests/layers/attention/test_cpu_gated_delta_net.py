"""The gated delta net's ops against transformers' recurrence, and across many steps."""

import itertools

import pytest
import torch
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from vllm_weft.ops.compare import assert_close
from vllm_weft.ops.gated_delta_net import causal_conv1d, gated_delta_rule

NUM_HEADS, KEY_SIZE, VALUE_SIZE = 2, 16, 40


def run_in_chunks(op, out, per_token, parameters, state, bounds):
    """One request, in slot 1. The slot starts as NaN, which a new request must not read."""
    for start, end in itertools.pairwise(bounds):
        requests = (
            torch.tensor([1], dtype=torch.int32),
            torch.tensor([0, end - start], dtype=torch.int32),
            torch.tensor([start > 0]),
        )
        op(out[start:end], *(x[start:end] for x in per_token), *parameters, state, *requests)
    assert state[0].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_state_equals_transformers_after_2000_decode_steps(dtype):
    bounds = [0, 1, 37, *range(100, 2101)]
    query, key = torch.randn(2, 2100, NUM_HEADS, KEY_SIZE, dtype=dtype)
    value = torch.randn(2100, NUM_HEADS, VALUE_SIZE, dtype=dtype)
    a, b = torch.randn(2, 2100, NUM_HEADS, dtype=dtype)
    b -= 4  # With these gates, the first head retains a token for hundreds of steps.
    a_log, dt_bias = torch.tensor([-8.0, -2.0]), torch.randn(NUM_HEADS)
    out, state = (
        torch.empty_like(value),
        torch.full((2, NUM_HEADS, KEY_SIZE, VALUE_SIZE), torch.nan),
    )

    run_in_chunks(gated_delta_rule, out, (query, key, value, a, b), (a_log, dt_bias), state, bounds)

    log_decay = -a_log.exp() * torch.nn.functional.softplus(a.float() + dt_bias)
    expected, expected_state = torch_recurrent_gated_delta_rule(
        *(x.float()[None] for x in (query, key, value, log_decay, b.float().sigmoid())),
        initial_state=None,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    assert_close(state[1], expected_state[0])
    assert_close(out, expected[0].to(dtype))


@pytest.mark.parametrize("bounds", [[0, 9], [0, 1, 2, 4, 9], range(10)], ids=str)
def test_convolution_in_chunks_equals_conv1d(bounds):
    x, weight = torch.randn(9, 20), torch.randn(20, 4)
    out, state = torch.empty_like(x), torch.full((2, 3, 20), torch.nan)

    run_in_chunks(causal_conv1d, out, (x,), (weight,), state, bounds)

    expected = torch.conv1d(x.T, weight[:, None], padding=3, groups=20)[:, :9].T
    assert_close(out, torch.nn.functional.silu(expected))
    assert torch.equal(state[1], x[-3:])
