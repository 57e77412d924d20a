"""The check that a kernel must pass on the user's device."""

import pytest
import torch

from vllm_weft.ops.verification import Case, find_failure

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def check(actual, expected, baseline=None):
    return find_failure(Case(lambda index: actual, lambda: expected), baseline)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale", [1e-6, 1, 1e3])
def test_rounding_passes_at_any_scale(dtype, scale):
    for _ in range(20):
        exact = torch.randn(8, 512, dtype=torch.float64) * torch.randn(512).exp() * scale / 10
        noise = 1 + torch.randn_like(exact) * torch.finfo(dtype).eps / 2
        assert check((exact * noise).to(dtype), exact.to(dtype), exact.to(dtype)) is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda x: x.mul_(1.03),
        lambda x: x[-1].zero_(),
        lambda x: x[3, 7].add_(0.5),
        lambda x: x[0, 0].fill_(torch.nan),
        lambda x: x[0, 0].fill_(torch.inf),
    ],
)
def test_small_or_local_error_fails(dtype, corrupt):
    expected = torch.randn(64, 4096, dtype=dtype)
    corrupt(actual := expected.clone())

    assert "differs from the reference" in check(actual, expected)


def test_reference_that_misreads_the_layer_fails_but_a_rerouted_token_does_not():
    expected = torch.randn(5, 64, dtype=torch.bfloat16)
    rerouted = expected.clone()
    rerouted[2] = 1

    assert check(expected, expected, rerouted) is None
    assert "differs from vLLM's kernel" in check(expected, expected, expected * 2.5)


def test_error_is_one_line_and_a_missing_output_fails():
    def raise_error(index):
        raise RuntimeError("\n---\nloc(1): error: out of registers\nmore")

    x = torch.ones(2, 2)
    assert find_failure(Case(raise_error, lambda: x)) == (
        "it does not compile or run (RuntimeError: loc(1): error: out of registers)"
    )
    assert "shape or dtype" in check([x], [x, x])
