"""Which batches the attention layer gives to the decode kernel, and which to FlashAttention."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.v1.attention.backends import flash_attn

from tests.conftest import DEVICE, DEVICE_MARKS
from tests.support.config import create_cuda_config
from tests.support.models import save_tiny_model
from vllm_weft.layers.attention import cuda as attention
from vllm_weft.layers.records import create_layer_records
from vllm_weft.ops import backend_registry
from vllm_weft.ops.compare import assert_close
from vllm_weft.ops.decode_attention import _make_sample, decode_attention
from vllm_weft.ops.samples import Inputs
from vllm_weft.selection.feature import LoadedModel
from vllm_weft.selection.features import resolve_plan

pytestmark = DEVICE_MARKS

NUM_HEADS, NUM_KV_HEADS, HEAD_SIZE, WINDOW = 4, 2, 16, 20


@pytest.fixture(autouse=True)
def without_prologue(monkeypatch):
    """Then whatever the decode kernel does not take goes to vLLM's `forward`."""
    monkeypatch.setenv("VLLM_WEFT_PASSES", "-attention_prologue")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model("qwen3", tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("num_tokens", "options", "metadata", "is_launched"),
    [
        (1, {}, {}, True),
        (8, {"sliding_window": WINDOW}, {}, True),
        (9, {}, {}, False),
        (2, {}, {"max_query_len": 2}, False),
        (2, {}, {"causal": False}, False),
        (2, {"logits_soft_cap": 30.0}, {}, False),
    ],
)
def test_kernel_runs_only_for_small_causal_decode_batches(
    model, monkeypatch, num_tokens, options, metadata, is_launched
):
    options = {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto"} | options
    new = Inputs(num_tokens, torch.float32, DEVICE)
    sample = _make_sample(NUM_HEADS, NUM_KV_HEADS, HEAD_SIZE, 50, options["sliding_window"] or 0)(
        new
    )
    expected, query, kv_cache, block_table, query_start_loc, seq_lens, scale, _ = sample
    defaults = {
        "num_actual_tokens": num_tokens,
        "max_query_len": 1,
        "query_start_loc": query_start_loc,
        "seq_lens": seq_lens,
        "block_table": block_table,
        "causal": True,
        "mm_prefix_query_range_tensor": None,
        "rswa_prefix_lens": None,
    }
    kernels = mock.Mock(wraps=backend_registry.load_kernels("triton", decode_attention.file))
    monkeypatch.setattr(decode_attention, "kernels", lambda device_type: kernels)
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 3)
    monkeypatch.setattr(flash_attn.FlashAttentionImpl, "forward", vllm_forward := mock.Mock())
    with set_current_vllm_config(config := create_cuda_config(model, monkeypatch)):
        impl = attention.WeftFlashAttention(NUM_HEADS, HEAD_SIZE, scale, NUM_KV_HEADS, **options)
    impl.bind_kernels(config, resolve_plan(config))

    output, batch = torch.zeros_like(expected), SimpleNamespace(**defaults | metadata)
    impl.forward(None, query, query, query, kv_cache, batch, output)

    assert (kernels.decode_attention.called, vllm_forward.called) == (is_launched, not is_launched)
    if is_launched:
        decode_attention.reference(*sample)
        assert_close(output, expected)


@pytest.fixture
def create_impl(model, monkeypatch):
    """Builds the implementation of the model's only attention layer."""
    config = create_cuda_config(model, monkeypatch)
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 3)

    def create(head_size=HEAD_SIZE):
        with set_current_vllm_config(config):
            impl = attention.WeftFlashAttention(
                NUM_HEADS, head_size, 1.0, NUM_KV_HEADS, None, None, "auto"
            )
        config.compilation_config.static_forward_context["layer"] = SimpleNamespace(impl=impl)
        impl.bind_kernels(config, plan := resolve_plan(config))
        records = create_layer_records(LoadedModel(config, []), plan)
        return impl, next(record for record in records if record["pass"] == "decode_attention")

    return create


@pytest.mark.parametrize(("ranges", "expected"), [("", [1, 8]), ("decode_attention=2-4", [2, 4])])
def test_reported_range_equals_launch_range(create_impl, monkeypatch, ranges, expected):
    monkeypatch.setenv("VLLM_WEFT_RANGES", ranges)
    kernel = mock.Mock()
    monkeypatch.setattr(decode_attention, "bind", lambda *_: kernel)
    monkeypatch.setattr(flash_attn.FlashAttentionImpl, "forward", mock.Mock())
    impl, record = create_impl()

    for num_tokens in range(1, 20):
        x = torch.empty(num_tokens)
        metadata = mock.MagicMock(
            num_actual_tokens=num_tokens,
            max_query_len=1,
            query_start_loc=torch.arange(num_tokens + 1),
            causal=True,
            mm_prefix_query_range_tensor=None,
            rswa_prefix_lens=None,
        )
        impl.forward(None, x, x, x, x, metadata, x)

    assert (record["pass"], record["range"], record["rewrites"]) == (
        "decode_attention",
        expected,
        1,
    )
    launched = [len(call.args[0]) for call in kernel.call_args_list]
    assert launched == list(range(expected[0], expected[1] + 1))


def test_unsupported_layer_is_reported(create_impl):
    assert "head_size=512" in create_impl(head_size=512)[1]["skipped"]

    for name, value, reason in [
        ("attn_type", "encoder", "decoder's self-attention"),
        ("kv_cache_dtype", "fp8", "kv_cache_dtype=fp8"),
        ("sinks", torch.ones(1), "sinks"),
        ("dcp_world_size", 2, "context parallelism"),
        ("pcp_world_size", 2, "context parallelism"),
    ]:
        impl, _ = create_impl()
        setattr(impl, name, value)
        assert reason in impl._get_unsupported_feature_reason()


def test_direct_call_passes_what_vllm_passes(create_impl, monkeypatch):
    monkeypatch.delenv("VLLM_WEFT_PASSES")
    direct_call, vllm_call = mock.Mock(), mock.Mock()
    monkeypatch.setattr(attention.fa_utils, "flash_attn_varlen_func", direct_call, raising=False)
    monkeypatch.setattr(flash_attn, "_FA4_DENSE_ATTENTION_KERNEL", vllm_call)
    impl, _ = create_impl()
    query, output = torch.randn(2, 12, NUM_HEADS, HEAD_SIZE)
    metadata = SimpleNamespace(
        num_actual_tokens=10,
        max_query_len=7,
        max_seq_len=30,
        query_start_loc=torch.tensor([0, 3, 10]),
        seq_lens=torch.tensor([30, 7]),
        block_table=torch.tensor([[0, 1], [2, 3]]),
        scheduler_metadata=torch.tensor([5]),
        max_num_splits=4,
        causal=True,
        mm_prefix_query_range_tensor=None,
        rswa_prefix_lens=None,
    )
    kv_cache = torch.randn(4, NUM_KV_HEADS, 16, 2 * HEAD_SIZE)
    monkeypatch.setattr(impl, "_descale", lambda *_: None)
    arguments = mock.Mock(), query, query, query, kv_cache, metadata, output

    impl.forward(*arguments)
    flash_attn.FlashAttentionImpl.forward(impl, *arguments)

    names = "q", "k", "v", "max_seqlen_q", "cu_seqlens_q", "max_seqlen_k"
    actual = (
        dict(zip(names, direct_call.call_args.args, strict=True)) | direct_call.call_args.kwargs
    )
    expected = {
        name: value for name, value in vllm_call.call_args.kwargs.items() if value is not None
    }
    assert expected.pop("softcap") == 0
    torch.testing.assert_close(actual, expected)
