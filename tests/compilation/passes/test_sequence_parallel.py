"""The rewrite on real ranks. Every check compares values at 1, 2, 3, 5 and 12 tokens."""

import functools

import pytest
import torch
from torch.nn import functional

from tests.compilation.models import create_random_model, dense_model, moe_model
from tests.compilation.sharded import (
    HIDDEN_SIZE,
    Result,
    add_norm,
    attention,
    check_rewrite,
    rms_norm,
)

BYTES_PER_TOKEN = HIDDEN_SIZE * 4


@pytest.fixture
def rewrite(ranks):
    def run(model, tp_size=2, **options) -> Result:
        first, *others = ranks.run(tp_size, functools.partial(check_rewrite, model, **options))
        assert all(other.outcome == first.outcome for other in others)
        return first

    return run


@pytest.mark.parametrize(("tp_size", "split"), [(2, False), (2, True), (3, True), (4, False)])
def test_moe_layer_sends_a_third_fewer_bytes(rewrite, tp_size, split):
    result = rewrite(moe_model, tp_size, split=split)

    bytes_per_collective = BYTES_PER_TOKEN * (tp_size - 1) // tp_size
    embedding = 2 * BYTES_PER_TOKEN * (tp_size - 1) // tp_size
    before, after = result.get_before_after("bytes_per_token")
    assert (before, after) == (
        embedding + 3 * (embedding + bytes_per_collective),
        (2 + 3 * 2) * bytes_per_collective,
    )
    assert result.outcome.rewrites == 7
    assert (result.after["reduce_scatter_rows"], result.after["all_gather_rows"]) == (4, 4)
    for removed_op in ("all_reduce", "all_gather", "sequence_parallel_chunk_impl", "gather_packed"):
        assert not result.after[removed_op]


def test_shapes_at_graph_splits_are_unchanged(rewrite):
    result = rewrite(moe_model, split=True)

    assert result.after["pack_shard"] == 3
    assert set(result.shapes_at_splits) == {(12, HIDDEN_SIZE)}


@pytest.mark.parametrize("epsilon", [1e-5, 0.37])
def test_any_epsilon_is_rewritten(rewrite, epsilon):
    assert rewrite(functools.partial(moe_model, epsilon=epsilon)).outcome.rewrites == 7


@pytest.mark.parametrize(("tp_size", "split"), [(2, True), (3, False)])
def test_deepstack_embeddings_are_chunked(rewrite, tp_size, split):
    result = rewrite(functools.partial(moe_model, deepstack=True), tp_size, split=split)

    assert (result.outcome.rewrites, result.after["maybe_chunk_residual"]) == (7, 3)


@pytest.mark.parametrize("num_tokens", [1, 4, 5])
def test_static_shape_graph_is_rewritten(rewrite, num_tokens):
    result = rewrite(moe_model, static_num_tokens=num_tokens)

    assert result.outcome.rewrites == 7
    assert result.after["zero_padding_"] == 3 * (num_tokens % 2)


@pytest.mark.parametrize("split", [False, True])
def test_dense_layer_sends_equal_bytes_in_fused_collectives(rewrite, split):
    result = rewrite(dense_model, split=split)

    assert result.get_before_after("bytes_per_token") == (5 * BYTES_PER_TOKEN, 5 * BYTES_PER_TOKEN)
    assert result.after["reduce_scatter_norm_gather"] == 4
    assert not result.after["fused_add_rms_norm"]


@pytest.mark.parametrize("split", [False, True])
def test_only_savings_skips_rewrites_that_save_no_bytes(rewrite, split):
    dense = rewrite(dense_model, split=split, only_savings=True)
    moe = rewrite(moe_model, split=split, only_savings=True)

    assert dense.after == dense.before
    assert "sharding it would remove no collective" in dense.outcome.left_alone
    assert moe.get_before_after("bytes_per_token") == (
        11 * BYTES_PER_TOKEN // 2,
        8 * BYTES_PER_TOKEN // 2,
    )


def granite(layers, x, extra):
    x = layers.project(x)
    x = x + layers.project(rms_norm(x, layers.gamma, 1e-6)) * 0.22
    return rms_norm(x + layers.project(rms_norm(x, layers.gamma, 1e-6)) * 0.22, layers.gamma, 1e-6)


def leading_batch(layers, x, extra):
    x = layers.project(x)[None]
    x = x + layers.project(attention(rms_norm(x, layers.gamma, 1e-6)[0])[None])
    return rms_norm(x + layers.project(rms_norm(x, layers.gamma, 1e-6)), layers.gamma, 1e-6)[0]


def decomposed_norm(layers, x, extra):
    x = layers.project(x).double()
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + layers.gamma)
    return functional.layer_norm(x.float(), [HIDDEN_SIZE], layers.gamma, layers.beta)


def with_bias(layers, x, extra):
    y, _, residual_out = torch.ops.weft.npu_add_rms_norm_bias(
        layers.project(x), x, layers.gamma, layers.beta, 1e-3
    )
    return torch.ops.weft.npu_add_rms_norm_bias(
        layers.experts(y), residual_out, layers.gamma, layers.beta, 1e-3
    )[0]


def per_head_scaling(layers, x, extra):
    heads = layers.project(x).view(-1, 4, HIDDEN_SIZE // 4)
    return (heads / heads.abs().amax(-1, keepdim=True)).flatten(1)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    ("model", "rewrites", "fused"),
    [
        (granite, 3, 2),
        (leading_batch, 3, 2),
        (decomposed_norm, 1, 0),
        (with_bias, 2, 0),
        (per_head_scaling, 1, 0),
    ],
)
def test_per_token_ops_move_before_the_gather(rewrite, model, rewrites, fused, split):
    result = rewrite(model, 3, split=split)

    assert (result.outcome.rewrites, result.outcome.totals["fused_steps"]) == (rewrites, fused)
    assert not result.after["all_reduce"]


def test_gather_follows_per_token_quantization(rewrite):
    def model(layers, x, extra):
        y = rms_norm(layers.all_reduce(x), layers.gamma, 1e-6)
        scale = y.abs().amax(-1, keepdim=True) / 448
        return attention((y / scale).to(torch.float8_e4m3fn).float().cumsum(0)), scale

    before, after = rewrite(model).get_before_after("bytes_per_token")

    assert (before, after) == (BYTES_PER_TOKEN, (BYTES_PER_TOKEN + HIDDEN_SIZE + 4) // 2)


def test_gather_stays_before_an_upcast(rewrite):
    result = rewrite(
        lambda layers, x, extra: rms_norm(layers.project(x), layers.gamma, 1e-6).double()
    )

    assert result.outcome.rewrites == 1
    assert result.get_before_after("bytes_per_token") == (BYTES_PER_TOKEN, BYTES_PER_TOKEN)


def column_shard(layers, x, extra):
    return layers.project(x)[:, 4 * layers.rank : 4 * layers.rank + 4] * 2


def reduced_variance(layers, x, extra):
    local = layers.partial(x)
    return (local * layers.all_reduce(local.pow(2).sum(-1, keepdim=True)).rsqrt()).amax(-1)


def mutated_input(layers, x, extra):
    reduced = layers.project(x)
    extra.add_(layers.partial(x))
    return reduced + extra


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda layers, x, extra: layers.project(x).cumsum(0), "aten::cumsum is not known"),
        (
            lambda layers, x, extra: layers.project(x).sum(0, keepdim=True) + x,
            "aten::sum is not known",
        ),
        (
            lambda layers, x, extra: layers.project(x) + layers.partial(x),
            "may differ between ranks",
        ),
        (
            lambda layers, x, extra: layers.project(x) + attention(layers.partial(x)),
            "may differ between ranks",
        ),
        (mutated_input, "may differ between ranks"),
        (column_shard, "aten::slice is not known"),
    ],
)
def test_unsupported_graph_is_unchanged_with_a_skip_reason(rewrite, model, reason, split):
    result = rewrite(model, split=split)

    assert result.after == result.before
    assert reason in "".join(result.outcome.left_alone)


def test_reduced_statistic_does_not_shard_a_column_shard(rewrite):
    assert rewrite(reduced_variance).get_before_after("bytes_per_token") == (4, 4)


def pipeline_stage(layers, x, residual, block):
    for _ in range(3):
        x, residual = add_norm(x, residual, layers.gamma, 1e-6)
        x, residual = add_norm(layers.project(attention(x)), residual, layers.gamma, 1e-6)
        x = getattr(layers, block)(x)
    return x, residual


@pytest.mark.parametrize("split", [False, True])
def test_pipeline_stage_outputs_are_unsharded(rewrite, split):
    moe = rewrite(functools.partial(pipeline_stage, block="experts"), split=split)
    dense = rewrite(functools.partial(pipeline_stage, block="project"), split=split)

    assert moe.get_before_after("bytes_per_token") == (
        9 * BYTES_PER_TOKEN // 2,
        7 * BYTES_PER_TOKEN // 2,
    )
    assert dense.after == dense.before
    assert "would send more bytes" in "".join(dense.outcome.left_alone)


@pytest.mark.parametrize("split", [False, True])
def test_aux_hidden_states_are_gathered(rewrite, split):
    def model(layers, x, residual):
        x, residual = pipeline_stage(layers, x, residual, "experts")
        aux_hidden = x + residual
        x, residual = pipeline_stage(layers, x, residual, "experts")
        return add_norm(x, residual, layers.gamma, 1e-6)[0], aux_hidden

    assert rewrite(model, split=split).get_before_after("bytes_per_token") == (
        18 * BYTES_PER_TOKEN // 2,
        13 * BYTES_PER_TOKEN // 2,
    )


def check_random_graphs(rewrite, seeds):
    num_rewritten = 0
    for seed in seeds:
        options = {"split": seed % 2, "only_savings": seed % 5 == 0}
        try:
            result = rewrite(create_random_model(seed), 2 + seed % 3, **options)
            before, after = result.get_before_after("bytes_per_token")
            assert after <= before
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        num_rewritten += result.outcome.rewrites > 0
    assert num_rewritten > len(seeds) / 3


@pytest.mark.slow
def test_random_graphs_keep_their_values_and_send_no_more(rewrite):
    check_random_graphs(rewrite, range(18))


@pytest.mark.matrix
def test_many_random_graphs(rewrite):
    check_random_graphs(rewrite, range(18, 120))
