import random
import re

import pytest
import torch
from torch._inductor.compile_fx import compile_fx
from torch._inductor.utils import run_and_get_code

import vllm_weft.ops  # noqa: F401
from tests.compilation.mutating_ops import accumulate_, halve_, mix_
from tests.support.graphs import RewrittenFunction, compile_once
from vllm_weft.compilation.graphs import get_fake_value
from vllm_weft.compilation.memory.aliases import get_view_base, has_same_layout, may_overlap
from vllm_weft.compilation.memory.in_place import restore_in_place

COPY_OPS = ("auto_functionalized", "auto_functionalized_v2", "slice_scatter", "select_scatter")


@pytest.fixture(params=[False, True], ids=["v1", "v2"], autouse=True)
def wrapper_version(request):
    with torch._inductor.config.patch(enable_auto_functionalized_v2=request.param):
        yield


def rewrite_and_compare(function, **options) -> RewrittenFunction:
    """Outputs and mutated inputs must equal those of the unchanged functionalized graph."""
    results = []
    for step in (lambda graph: None, lambda graph: restore_in_place(graph, **options)):
        compiled = RewrittenFunction(step).trace(function, torch.randn(7, 12))
        inputs = [
            torch.arange(num_tokens * 12.0).view(num_tokens, 12).sin() for num_tokens in (2, 7)
        ]
        results.append(([compiled(x) for x in inputs], inputs))
    torch.testing.assert_close(*results)
    return compiled


def query_and_key(x):
    q, k, v = (x * 2).split([6, 3, 3], dim=1)
    mix_(q, k)
    return q + 1, k + 1, v + 1


def heads_of_query_and_key(x):
    qkv = x * 2
    mix_(qkv[:, :6].view(-1, 2, 3), qkv[:, 6:9].view(-1, 1, 3), 3.0)
    return qkv


def returns_a_value(x):
    y = x * 2
    return accumulate_(y[:, 3], x, alpha=0.3), y


def list_and_optional(x):
    y, z = x * 2, x * 3
    return *halve_([y[:, :2], y[:, 2:4], z], None), y, z


def written_back_to_the_input(x):
    mix_(x[:, :4], x[:, 4:])
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        query_and_key,
        heads_of_query_and_key,
        returns_a_value,
        list_and_optional,
        written_back_to_the_input,
    ],
)
def test_in_place_pass_removes_slice_scatter(function):
    compiled = rewrite_and_compare(function)

    assert compiled.outcome.rewrites == 1, compiled.outcome
    assert any(compiled.before[name] for name in COPY_OPS)
    assert not any(compiled.after[name] for name in (*COPY_OPS, "clone", "copy_"))


def old_value_read_later(x):
    y = x * 2
    z = y.clone()
    accumulate_(z, x)
    return y + z


def passed_twice(x):
    y = x * 2
    return accumulate_(y, y), y


def overlapping_views(x):
    y = x * 2
    mix_(y[:, :6], y[:, 5:])
    return y


def non_donated_input(x):
    z = x.clone()
    accumulate_(z, torch.ones(3))
    return z + 1


def remove_clones(graph):
    """As Inductor's no-op removal, which relies on the wrapper to copy."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        x, copy = get_fake_value((node.args[0], node))
        if has_same_layout(x, copy) and not get_view_base(node.args[0]):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    return graph


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (old_value_read_later, "the old value is read later"),
        (passed_twice, "the op's arguments overlap"),
        (overlapping_views, "the op's arguments overlap"),
        (non_donated_input, "the op mutates a graph input that is not donated"),
    ],
)
def test_unsafe_call_stays_functionalized(function, reason):
    compiled = RewrittenFunction(lambda graph: restore_in_place(remove_clones(graph)))
    compiled.trace(function, torch.randn(7, 12))

    assert (compiled.outcome.rewrites, compiled.outcome.left_alone) == (0, {reason: 1})


def test_a_donated_input_is_written_in_place():
    def step(graph):
        return restore_in_place(remove_clones(graph), donated=graph.find_nodes(op="placeholder"))

    compiled = RewrittenFunction(step).trace(non_donated_input, torch.randn(7, 12))
    x = torch.ones(7, 12)

    assert torch.equal(compiled(x), x + 1)
    assert x[0, 0] == 1.5


def get_generated_code(function, x, with_pass: bool) -> tuple[str, object]:
    step = (lambda graph: restore_in_place(graph, partial_writes_only=True)) if with_pass else None
    patches = {"post_grad_custom_post_pass": step, "force_disable_caches": True}
    with torch._inductor.config.patch(patches):
        result, (code,) = run_and_get_code(lambda: compile_once(function, compile_fx, [x])(x))
    return code[code.index("def call(") :], result


def rotary_inside_qkv(x):
    qkv = x @ torch.eye(12)
    q, k, v = qkv.split([4, 4, 4], dim=1)
    cache = torch.ones(1, 4)
    torch.ops.weft.rotary_embedding(x.new_zeros(len(x), dtype=torch.long), q, k, 4, cache, True)
    return q @ k.t() @ v


def norm_in_place(x):
    y, residual = x @ torch.eye(12), x @ torch.ones(12, 12)
    torch.ops.weft.add_rms_norm_(y, residual, None, 1e-6)
    return y @ residual.t()


@pytest.mark.parametrize("function", [rotary_inside_qkv, norm_in_place])
def test_generated_code_has_no_copy_around_weft_ops(function):
    x = torch.randn(7, 12)
    code, result = get_generated_code(function, x, with_pass=True)

    torch.testing.assert_close(result, function(x))
    assert mutates_matmul_outputs(code)


def mutates_matmul_outputs(code: str) -> bool:
    """Whether the op mutates both matmul output buffers directly, with no copy back."""
    written = re.findall(r"buf\d+", re.search(r"torch\.ops\.weft\.\w+\.default\((.*)\)", code)[1])
    products = set(re.findall(r"extern_kernels\.mm\(.*out=(buf\d+)", code))
    copies = re.search(r"cpp_fused\w*(clone|copy|scatter)|\.copy_\(", code)
    return sum(name in products for name in written) == 2 and not copies


def test_inductor_alone_copies_views_under_the_wrapper_that_vllm_uses():
    code, _ = get_generated_code(rotary_inside_qkv, torch.randn(7, 12), with_pass=False)

    assert mutates_matmul_outputs(code) == torch._inductor.config.enable_auto_functionalized_v2


def test_may_overlap_has_no_false_negatives():
    rng = random.Random(0)
    buffer = torch.arange(5 * 4 * 6).view(5, 4, 6)

    def view():
        slices = [
            slice(*sorted(rng.sample(range(n + 1), 2)), rng.choice([1, 1, 2])) for n in buffer.shape
        ]
        return buffer[tuple(slices)].permute(rng.sample(range(3), 3))

    num_disjoint = 0
    for _ in range(2000):
        a, b = view(), view()
        if not may_overlap(a, b):
            num_disjoint += 1
            assert not set(a.flatten().tolist()) & set(b.flatten().tolist())
    assert num_disjoint > 500


VIEWS = [
    lambda x: x,
    lambda x: x[:, :4],
    lambda x: x[:, 4:8],
    lambda x: x[:, 8:],
    lambda x: x[:, 2:10],
    lambda x: x[:, 11],
    lambda x: x.split(6, 1)[1],
    lambda x: x[:, :4].view(-1, 2, 2),
    lambda x: x.t()[4:8],
    lambda x: x[:1],
]
STEPS = [
    lambda a, b: mix_(a, b),
    lambda a, b: mix_(a, b),
    lambda a, b: accumulate_(a, b),
    lambda a, b: halve_([a], b)[0],
    lambda a, b: a.sin() + b.sum(),
    lambda a, b: a.add_(1).sum(),
    lambda a, b: accumulate_(a.clone(), b),
]


def create_random_function(seed):
    rng = random.Random(seed)

    def choose_operand():
        return rng.choice([0, 1, 1, 1, 2, 3]), rng.choice(VIEWS)

    steps = [(rng.choice(STEPS), choose_operand(), choose_operand()) for _ in range(4)]
    returned = [choose_operand() for _ in range(2)]

    def function(x):
        buffers = [x, x * 2, x.cos()]
        buffers.append(buffers[1].clone())
        results = [step(a(buffers[i]), b(buffers[j])) for step, (i, a), (j, b) in steps]
        return [r for r in results if r is not None] + [view(buffers[i]) for i, view in returned]

    return function


def check_random_graphs(seeds):
    num_rewritten = num_skipped = 0
    for seed in seeds:
        x, results = torch.randn(7, 12), []
        for step in (lambda graph: None, restore_in_place):
            compiled = RewrittenFunction(lambda graph, step=step: step(remove_clones(graph)))
            compiled.trace(create_random_function(seed), x.clone())
            results.append((compiled(argument := x.clone()), argument))
        torch.testing.assert_close(*results, msg=f"seed {seed}")
        num_rewritten += compiled.outcome.rewrites
        num_skipped += compiled.outcome.left_alone.total()
    assert min(num_rewritten, num_skipped) > len(seeds) / 4


@pytest.mark.slow
def test_random_aliasing_graphs_keep_their_values():
    check_random_graphs(range(12))


@pytest.mark.matrix
def test_many_random_aliasing_graphs():
    check_random_graphs(range(12, 150))
