"""The overlap tests of Python and of C++, against the addresses of random views."""

import random

import pytest
import torch

from vllm_weft.ops import OPS

ADD_NORM = OPS["add_rms_norm_"]


def generate_view_pairs():
    """Two views of one buffer whose values are their addresses, and whether any address repeats."""
    generator = random.Random(0)
    for _ in range(1500):
        buffer, views = torch.arange(256.0), []
        shape = [generator.randint(1, 3) for _ in range(3)]
        for index in range(2):
            if not index or generator.random() < 0.5:
                strides = generator.choice((4, 6, 24, 36)), generator.choice((2, 3, 8, 12)), 1
            views.append(buffer.as_strided(shape, strides, generator.randrange(30)))
        addresses = torch.stack(views)
        yield *views, addresses.unique().numel() < addresses.numel()


def test_no_overlap_is_missed():
    counts = {False: 0, True: 0}
    for x, residual, overlaps in generate_view_pairs():
        uses_reference = bool(ADD_NORM.check(x, residual, None, 1e-6))
        assert uses_reference or not overlaps
        counts[uses_reference] += 1
    assert min(counts.values()) > 300


@pytest.mark.skipif(ADD_NORM.get_backend("cpu") != "cpu", reason="the kernels are not built")
def test_fast_path_agrees_with_python(monkeypatch):
    assert ADD_NORM.kernels("cpu")
    check, python_calls = ADD_NORM.check, []
    monkeypatch.setattr(ADD_NORM, "_run", lambda _, args: python_calls.append(args))
    for x, residual, overlaps in generate_view_pairs():
        python_calls.clear()
        ADD_NORM(x, residual, None, 1e-6)
        assert python_calls or not overlaps
        # C++ tests each pair of outputs in both orders.
        reasons = check(x, residual, None, 1e-6), check(residual, x, None, 1e-6)
        assert bool(python_calls) == any(reasons)


@pytest.mark.parametrize("dim", [1, 2], ids=["by token", "by head"])
def test_query_and_key_of_one_qkv_buffer_are_disjoint(dim):
    query, key, _ = torch.randn(5, 6, 24).chunk(3, dim)
    cos_sin_cache = torch.randn(5, 8)
    args = torch.arange(5), query, key, query.shape[2], cos_sin_cache, True
    assert OPS["rotary_embedding"].check(*args) is None
