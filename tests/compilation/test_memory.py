"""The peak memory estimate, its verification, reordering, and the peak guard on fusions."""

import functools
import random
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.compilation.mutating_ops import accumulate_, mix_
from tests.compilation.passes.test_in_place import create_random_function, remove_clones
from tests.support.graphs import RewrittenFunction, compile_once, count_ops
from vllm_weft import settings
from vllm_weft.compilation import graphs
from vllm_weft.compilation.base import Outcome, Pass, Tokens
from vllm_weft.compilation.memory import order
from vllm_weft.compilation.memory.guard import rewrite_with_peak_guard
from vllm_weft.compilation.memory.in_place import restore_in_place
from vllm_weft.compilation.memory.peak import estimate_peak, get_in_place_graph
from vllm_weft.compilation.memory.verify import verify_peak

aten = torch.ops.aten
BYTES_PER_TOKEN = 12 * 4


def trace_function(function, step=lambda graph: None) -> RewrittenFunction:
    return RewrittenFunction(step).trace(function, torch.randn(7, 12))


def measure_allocator_peak(function, *args) -> int:
    """The peak according to the profiler's allocation events, independent of the estimator."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function(*args)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def test_buffer_is_freed_after_its_last_user():
    graph = trace_function(lambda x: x.sin().cos().exp().tan()).graph

    assert [estimate_peak(graph, tokens) for tokens in (1, 100)] == [
        3 * BYTES_PER_TOKEN,
        300 * BYTES_PER_TOKEN,
    ]


@pytest.mark.parametrize("version_2", [False, True])
def test_mutated_views_allocate_nothing_and_keep_their_buffer_alive(version_2):
    def function(x):
        q, k, v = (x * 2).split(4, dim=1)
        mix_(q, k)
        wide = torch.cat((q, k), 1)
        return wide.sin(), v

    with torch._inductor.config.patch(enable_auto_functionalized_v2=version_2):
        graph = trace_function(function).graph
    verification = verify_peak(get_in_place_graph(graph), 100)

    assert estimate_peak(graph, 100) == 100 * (12 + 12 + 8 + 8) * 4
    assert (verification.measured_peak, verification.first_error) == (
        estimate_peak(graph, 100),
        None,
    )


def test_dynamo_graphs_are_estimated_too():
    peaks = []

    def backend(full_graph, inputs):
        peaks.append(estimate_peak(full_graph.graph, 100))
        return full_graph.forward

    compile_once(
        lambda x: x.sin().view(-1, 6).mul_(2).split(3, 1)[1].cos(), backend, [torch.ones(7, 12)]
    )

    assert peaks == [100 * (12 + 12 + 6) * 4]


@torch.library.custom_op("weft_test::overallocate", mutates_args=())
def overallocate(x: torch.Tensor) -> torch.Tensor:
    return torch.cat((x, x))[: len(x)]


overallocate.register_fake(torch.empty_like)


def test_verification_names_the_first_wrong_node():
    verification = verify_peak(trace_function(lambda x: overallocate(x.sin()).cos()).graph, 10)

    assert (
        verification.first_error == "at overallocate the estimate is 1440 bytes, but 1920 are live"
    )


def branching(x):
    wide = [torch.cat([x + index] * 8, 1) for index in range(6)]
    return sum(tensor.sum(1) for tensor in wide)


def test_reordering_lowers_the_measured_peak():
    x = torch.randn(512, 12)
    original = trace_function(branching)
    reordered = trace_function(branching, lambda graph: order.minimize_peak(graph, 512) and None)

    torch.testing.assert_close(reordered(x), original(x))
    before, after = measure_allocator_peak(original, x), measure_allocator_peak(reordered, x)
    assert after < before / 3
    assert after + x.nbytes == pytest.approx(estimate_peak(reordered.graph, 512), rel=0.05)


def test_collectives_keep_their_order():
    import vllm.distributed  # noqa: F401  (registers the op)

    def function(x):
        reduced = [torch.ops.vllm.all_reduce(x.repeat(1, 3 + n), f"tp:{n}") for n in range(6)]
        return sum(tensor.sum(1) for tensor in reversed(reduced))

    graph = torch.fx.experimental.proxy_tensor.make_fx(function, tracing_mode="fake")(
        torch.ones(7, 12)
    ).graph
    before, after = order.minimize_peak(graph, 7)

    assert after < before
    names = [n.args[1] for n in graph.nodes if n.target is torch.ops.vllm.all_reduce.default]
    assert names == [f"tp:{n}" for n in range(6)]


@pytest.mark.parametrize(
    "method", [order.sort_by_least_peak, order.sort_breadth_first, order.sort_depth_first]
)
def test_every_order_preserves_mutation_dependencies(method):
    def step(graph):
        restore_in_place(remove_clones(graph))
        buffers = order.BufferTracker(graph, 7)
        calls = [node for node in graph.nodes if node.op == "call_function"]
        for node in method(order.find_dependencies(calls, buffers), buffers):
            graph.output_node().prepend(node)
        assert verify_peak(get_in_place_graph(graph), 7).first_error is None

    for seed in random.Random(method.__name__).sample(range(1000), 4):
        x, results = torch.randn(7, 12), []
        for rewrite in (lambda graph: remove_clones(graph) and None, step):
            compiled = trace_function(create_random_function(seed), rewrite)
            results.append((compiled(argument := x.clone()), argument))
        torch.testing.assert_close(*results, msg=f"seed {seed}")


def test_read_is_not_reordered_past_a_later_write():
    def function(x):
        y = x * 2
        early = y.repeat(1, 8)
        accumulate_(y, x)
        return y.repeat(1, 8).sum(1), early

    def step(graph):
        restore_in_place(graph)
        before, after = order.minimize_peak(graph, 7)
        # Scheduling `early` last would halve the peak.
        assert after == before

    x = torch.randn(7, 12)
    torch.testing.assert_close(trace_function(function, step)(x), function(x))


class WideningPass(Pass):
    """Swaps sin for cos, by way of a buffer that is `factor` times as wide."""

    factor = 1

    def rewrite(self, graph, tokens):
        outcome = Outcome()
        for node in graph.find_nodes(op="call_function", target=aten.sin.default):
            outcome.fuse(tokens, launches=1, bytes_per_token=8)
            with graph.inserting_before(node):
                wide = graphs.insert_call(
                    graph, aten.repeat.default, node.args[0], [1, self.factor]
                )
                part = graphs.insert_call(graph, aten.slice.Tensor, wide, 1, 0, 12)
                node.replace_all_uses_with(graphs.insert_call(graph, aten.cos.default, part))
            graph.erase_node(node)
        return outcome


@pytest.mark.parametrize(
    ("factor", "tokens", "applied"),
    [(1, Tokens(1, 64), True), (4, Tokens(1, 64), False), (4, Tokens(1, 8), True)],
)
def test_fusion_that_raises_the_peak_is_reverted(factor, tokens, applied):
    fusion = WideningPass(
        SimpleNamespace(scheduler_config=SimpleNamespace(max_num_batched_tokens=64))
    )
    fusion.factor = factor
    step = functools.partial(rewrite_with_peak_guard, fusion, tokens=tokens)
    compiled, x = trace_function(lambda x: x.sin().exp(), step), torch.randn(5, 12)

    assert torch.equal(compiled(x), (x.cos() if applied else x.sin()).exp())
    assert count_ops(compiled.graph)["repeat"] == compiled.outcome.rewrites == applied
    assert compiled.outcome.totals["launches_saved"] == applied
    assert ("it would raise the peak memory" in compiled.outcome.left_alone) != applied


@pytest.mark.parametrize(
    ("independent", "start", "is_fused"), [(True, 9, False), (True, 10, True), (False, 1, True)]
)
def test_fusion_min_bytes_applies_only_to_independent_ops(
    monkeypatch, independent, start, is_fused
):
    monkeypatch.setenv(settings.FUSION_MIN_BYTES.name, "1000")
    outcome = Outcome()

    assert (
        outcome.fuse(Tokens(start), launches=1, bytes_per_token=100, independent=independent)
        == is_fused
    )
    assert (outcome.rewrites, outcome.left_alone.total()) == (is_fused, not is_fused)
