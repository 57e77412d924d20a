"""The C++ kernels at sizes that cross their tiles and threads, called as models call them."""

import copy
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.support import DTYPES, assert_kernel_matches, assert_sample_matches
from vllm_weft.compat.torch_library import tree_leaves
from vllm_weft.ops import OPS, backend_registry
from vllm_weft.ops.backends import cpu
from vllm_weft.ops.compare import assert_close
from vllm_weft.ops.samples import Inputs

pytestmark = pytest.mark.skipif(bool(cpu.unavailable("cpu")), reason="the kernels are not built")

CPU_OPS = [op for op in OPS.values() if op.get_backend("cpu") == "cpu"]
deterministic = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.fixture
def thread_pool():
    num_threads = torch.get_num_threads()
    cpu.get_kernel("use_thread_pool")(True)
    yield
    cpu.get_kernel("use_thread_pool")(False)
    assert torch.get_num_threads() == num_threads


def build_sample(name, sample_index=0, num_tokens=3, dtype=torch.float32):
    return list(list(OPS[name].samples.values())[sample_index](Inputs(num_tokens, dtype, "cpu")))


def assert_matches(name, *args, expect_launch=True):
    op = OPS[name]
    assert_kernel_matches(op, backend_registry.load_kernels("cpu", op.file), args, expect_launch)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", CPU_OPS, ids=lambda op: op.name)
def test_samples_across_tiles(op, dtype):
    for name in op.samples:
        for num_tokens in (2,) if name == "very wide" else (1, 13, 150):
            assert_sample_matches(op, op.kernels("cpu"), name, Inputs(num_tokens, dtype, "cpu"))


@pytest.mark.parametrize("op", CPU_OPS, ids=lambda op: op.name)
def test_on_the_thread_pool(op, thread_pool):
    assert_matches(op.name, *build_sample(op.name, num_tokens=150))


def test_thread_pool_survives_errors_and_many_short_loops(thread_pool):
    invalid_args, valid_args = (
        build_sample("write_kv_cache", num_tokens=500),
        build_sample("linear", num_tokens=1),
    )
    invalid_args[3][-1] = 10**6
    expected = OPS["linear"](*valid_args)
    for _ in range(2000):
        with pytest.raises(IndexError):
            OPS["write_kv_cache"](*invalid_args)
        assert torch.equal(OPS["linear"](*valid_args), expected)


def test_thread_pool_exits_with_its_thread():
    process, args = psutil.Process(), build_sample("linear", num_tokens=1)
    num_threads = torch.get_num_threads()
    torch.set_num_threads(2)  # New threads inherit it, so each pool has one thread.
    initial_ids, pool_ids = {thread.id for thread in process.threads()}, set()

    def run_step():
        cpu.get_kernel("use_thread_pool")(True)
        OPS["linear"](*args)
        pool_ids.update({thread.id for thread in process.threads()} - initial_ids)

    for _ in range(50):
        (thread := threading.Thread(target=run_step)).start()
        thread.join()
    torch.set_num_threads(num_threads)
    assert len(pool_ids) >= 100
    deadline = time.monotonic() + 30
    while leaked_ids := pool_ids & {thread.id for thread in process.threads()}:
        assert time.monotonic() < deadline, f"{len(leaked_ids)} threads are still running"
        time.sleep(0.01)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["gumbel_argmax", "keep_likeliest"])
def test_sampling_with_non_finite_logits(name, value, dtype):
    for sample_index in range(len(OPS[name].samples)):
        logits, *per_row = build_sample(name, sample_index, num_tokens=24, dtype=dtype)
        for row, count in enumerate([1, 2, 30, 1001] * 6):
            logits[row, torch.randperm(1001)[:count]] = value
        results = []
        for call in (OPS[name], OPS[name].reference):
            num_tokens = call(masked := logits.clone(), *per_row)
            results.append(masked if num_tokens is None else num_tokens)
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", CPU_OPS, ids=lambda op: op.name)
def test_fast_path_equals_the_python_path(op):
    for build in op.samples.values():
        for num_tokens in (0, 5):
            args = build(Inputs(num_tokens, torch.bfloat16, "cpu"))
            reference_args = copy.deepcopy(args)
            actual, expected = (
                (op(*args), args),
                (op.run_with(op.kernels("cpu"), *reference_args), reference_args),
            )
            for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
                assert not isinstance(a, torch.Tensor) or torch.equal(a.float(), b.float())


@pytest.mark.parametrize("op", CPU_OPS, ids=lambda op: op.name)
def test_fast_path_bypasses_python(op, monkeypatch):
    monkeypatch.setattr(op, "check", None)
    op(*build_sample(op.name))


@pytest.mark.parametrize("op", CPU_OPS, ids=lambda op: op.name)
def test_fast_path_raises_the_python_shape_error(op):
    """The kernels must reject whatever the op's check rejects."""
    for sample_index in range(len(op.samples)):
        valid_args = build_sample(op.name, sample_index)
        for index, tensor in enumerate(valid_args):
            for dim in range(tensor.dim() if isinstance(tensor, torch.Tensor) else 0):
                args = [
                    *valid_args[:index],
                    tensor.narrow(dim, 0, max(tensor.shape[dim] - 1, 0)),
                    *valid_args[index + 1 :],
                ]
                try:
                    op.check(*op.fill_defaults(tuple(args)))
                except ValueError as expected:
                    with pytest.raises(ValueError) as raised:
                        op(*args)
                    assert str(raised.value) == str(expected)


@deterministic
@given(st.integers(1, 300), st.integers(1, 130), st.integers(1, 2200), st.sampled_from(DTYPES))
def test_linear_with_random_shapes(num_tokens, out_features, in_features, dtype):
    torch.manual_seed(0)
    inputs = Inputs(num_tokens, dtype, "cpu")
    assert_matches(
        "linear",
        inputs.randn_per_token(in_features),
        inputs.randn(out_features, in_features, scale=0.05),
        inputs.randn(out_features),
    )


@deterministic
@given(
    requests=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 900)), min_size=1, max_size=3),
    group_size=st.integers(1, 11),
    head_size=st.sampled_from([8, 40, 64, 128]),
    block_size=st.sampled_from([1, 16, 100]),
    causal=st.booleans(),
    window=st.sampled_from([0, 1, 50, 500]),
    dtype=st.sampled_from(DTYPES),
)
def test_attention_with_random_batches(
    requests, group_size, head_size, block_size, causal, window, dtype
):
    torch.manual_seed(0)
    query_lens, context_lens = torch.tensor(requests).T
    inputs = Inputs(int(query_lens.sum()), dtype, "cpu")
    max_num_blocks = int((query_lens + context_lens).max()) // block_size + 1
    query = inputs.randn_per_token(group_size, head_size)
    assert_matches(
        "paged_attention",
        torch.zeros_like(query),
        query,
        inputs.randn(len(requests) * max_num_blocks, 1, block_size, 2 * head_size),
        torch.randperm(len(requests) * max_num_blocks).view(-1, max_num_blocks).int(),
        torch.tensor([0, *query_lens.cumsum(0)]).int(),
        (query_lens + context_lens).int(),
        *(head_size**-0.5, causal, window, 0.0, None, None),
        expect_launch=bool(inputs.num_tokens),
    )


def test_attention_reference_equals_pytorchs():
    query, cache = torch.randn(40, 6, 16), torch.randn(1, 2, 40, 32)
    indices = (torch.tensor(x, dtype=torch.int32) for x in ([[0]], [0, 40], [40]))
    out = torch.empty_like(query)
    OPS["paged_attention"].reference(out, query, cache, *indices, 0.25, True, 0, 0.0, None, None)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query.transpose(0, 1), *cache[0].chunk(2, -1), is_causal=True, enable_gqa=True
    )
    assert_close(out, expected.transpose(0, 1))


def test_experts_past_one_batch_of_tokens():
    assert_matches("experts", *build_sample("experts", num_tokens=1100))


@pytest.mark.matrix
def test_last_row_past_two_billion_elements():
    x = torch.empty(175_000, 12_288, dtype=torch.bfloat16)
    x[-1].normal_()
    expected = OPS["rms_norm"].reference(x[-1:], None, 1e-6)
    assert_close(OPS["rms_norm"](x, None, 1e-6)[-1:], expected)


def test_rows_more_than_two_billion_elements_apart():
    """Untouched pages take no memory."""
    x = torch.empty(2, 2**31 + 64, dtype=torch.float16)[:, :64].normal_()
    residual = torch.randn(2, 64).half()
    expected, _, _ = OPS["npu_add_rms_norm_bias"].reference(x, residual, None)
    OPS["add_rms_norm_"](x, residual, None, 1e-6)
    assert_close(x, expected)


@pytest.mark.parametrize("name", ["default", "avx2", "avx512"])
def test_lower_instruction_sets(name):
    order = ["default", "avx2", "avx512", "avx512_bf16"]
    if order.index(name) >= order.index(cpu.get_instruction_set()):
        pytest.skip(f"this CPU runs {cpu.get_instruction_set()}")
    if name not in cpu.find_libraries():
        pytest.skip(f"{name} is built only with WEFT_CPU_BUILD=all")
    script = (
        "import sys, pytest, torch\n"
        "capabilities = dict(torch.cpu.get_capabilities(), avx512_bf16=False)\n"
        "torch.cpu.get_capabilities = lambda: capabilities\n"
        "from vllm_weft.ops.backends import cpu\n"
        f"assert cpu.get_instruction_set() == {name!r} and not cpu.unavailable('cpu')\n"
        f"sys.exit(pytest.main([{__file__!r}, '-qx', '-k', 'across_tiles or with_random']))"
    )
    env = os.environ | {"ATEN_CPU_CAPABILITY": name, "GOMP_SPINCOUNT": "1000"}
    run = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
