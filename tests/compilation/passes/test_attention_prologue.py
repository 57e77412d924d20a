"""The prologue pass on Dynamo's graphs, around a fake attention backend."""

from types import SimpleNamespace

import pytest
import torch
from vllm import ir
from vllm.forward_context import override_forward_context
from vllm.utils.torch_utils import _encode_layer_name
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from tests.conftest import DEVICE, DEVICE_MARKS
from vllm_weft.compilation.base import Tokens
from vllm_weft.compilation.passes.attention_prologue import AttentionPrologue
from vllm_weft.layers import layer_ops
from vllm_weft.ops.compare import assert_close
from vllm_weft.ops.rms_norm_fp8 import FP8
from vllm_weft.ops.rotary_embedding import make_sample_cos_sin_cache, rotated
from vllm_weft.ops.samples import Inputs
from vllm_weft.selection.features.attention_prologue import PrologueCompatible
from vllm_weft.selection.plan import KernelPlan, ShapePlan

pytestmark = DEVICE_MARKS

NUM_HEADS, NUM_KV_HEADS, HEAD_SIZE, NUM_TOKENS = 4, 2, 16, 5
NEW = Inputs(NUM_TOKENS, torch.float32, DEVICE)
layer_ops.register_ops()


class FakeAttentionImpl(PrologueCompatible):
    """Writes the cache as vLLM's does, and hands its query back."""

    def do_kv_cache_update(self, layer, key, value, cache, slot_mapping):
        rows = torch.cat((key / layer._k_scale, value / layer._v_scale), -1).to(cache.dtype)
        cache[slot_mapping[slot_mapping >= 0] // 4, :, slot_mapping[slot_mapping >= 0] % 4] = rows[
            slot_mapping >= 0
        ]

    def forward(self, layer, query, *_, output, **__):
        output.copy_(query)


def attend(q, k, v, writes=True):
    name = _encode_layer_name("layer")
    out = torch.empty(q.shape[0], NUM_HEADS, HEAD_SIZE, device=q.device)
    q, k, v = (
        q.view(-1, NUM_HEADS, HEAD_SIZE),
        k.view(-1, NUM_KV_HEADS, HEAD_SIZE),
        v.view(-1, NUM_KV_HEADS, HEAD_SIZE),
    )
    done = torch.ops.vllm.unified_kv_cache_update(k, v, name) if writes else None
    torch.ops.vllm.unified_attention_with_output(q, k, v, out, name, kv_cache_dummy_dep=done)
    return out


def normalize_heads(x, gamma, epsilon=1e-3):
    return ir.ops.rms_norm(x.unflatten(1, (-1, HEAD_SIZE)), gamma, epsilon).flatten(1)


def apply_rotary_emb(i, q, k, is_neox=True):
    return ir.ops.rotary_embedding(i.positions[0], q, k, HEAD_SIZE, i.cache, is_neox)


def plain(i, q, k, v):
    return attend(*apply_rotary_emb(i, q, k, is_neox=False), v)


def normed(i, q, k, v):
    return attend(
        *apply_rotary_emb(i, normalize_heads(q, i.gamma), normalize_heads(k, i.other_gamma)), v
    )


def offset_gamma(i, q, k, v):
    return attend(
        *apply_rotary_emb(
            i,
            normalize_heads(q, i.gamma.float() + 1.0),
            normalize_heads(k, i.other_gamma.float() + 1.0),
        ),
        v,
    )


def multi_axis(i, q, k, v):
    q, k = normalize_heads(q, i.gamma), normalize_heads(k, i.other_gamma)
    return attend(
        *rotated.overload(i.positions, q, k, HEAD_SIZE, i.cache, True, [2, 2, 2], True), v
    )


def quantized_query(i, q, k, v):
    q, k = apply_rotary_emb(i, q, k)
    return attend((q.float() * 2).clamp(-448, 448).to(FP8), k, v)


def shares_a_cache(i, q, k, v):
    q = ir.ops.rotary_embedding_query_only(
        i.positions[0], normalize_heads(q, i.gamma), HEAD_SIZE, i.cache, True
    )
    return attend(q, k, v, writes=False)


def decomposed_rotary(i, q, k, v, repeated=True):
    angles = i.positions[0].float()[None, :, None] * i.gamma[: HEAD_SIZE // 2]
    angles = torch.cat((angles, angles if repeated else angles / 2), dim=-1)
    cos, sin = (angles.cos() * 1.5).unsqueeze(1), (angles.sin() * 1.5).unsqueeze(1)

    def rotate(x):
        x = x.view(1, x.shape[0], -1, HEAD_SIZE).transpose(1, 2)
        swapped = torch.cat((-x[..., HEAD_SIZE // 2 :], x[..., : HEAD_SIZE // 2]), dim=-1)
        return (x * cos + swapped * sin).transpose(1, 2).reshape(x.shape[2], -1)

    return attend(rotate(q), rotate(k), v)


def unequal_halves(i, q, k, v):
    return decomposed_rotary(i, q, k, v, repeated=False)


def two_epsilons(i, q, k, v):
    return attend(
        *apply_rotary_emb(i, normalize_heads(q, i.gamma), normalize_heads(k, i.gamma, 0.5)), v
    )


def one_norm_over_all_heads(i, q, k, v):
    return attend(
        *apply_rotary_emb(i, ir.ops.rms_norm(q, None, 1e-3), ir.ops.rms_norm(k, None, 1e-3)), v
    )


def scaled_query(i, q, k, v):
    q, k = apply_rotary_emb(i, q, k)
    return attend(q * 2, k, v)


def key_with_two_users(i, q, k, v):
    q, k = apply_rotary_emb(i, q, k)
    return attend(q, k, v) + k.sum()


def source_overwritten(i, q, k, v):
    turned = apply_rotary_emb(i, q, k)
    q.zero_()
    return attend(*turned, v)


def run_pass(model, cache_dtype=torch.float32, shapes=None, **attributes):
    """The pass's outcome and the graph's code, once the output and the cache prove unchanged."""
    scales = (0.02, 0.05) if cache_dtype == FP8 else (1.0, 1.0)
    defaults = {
        "impl": FakeAttentionImpl(),
        "attn_type": "decoder",
        "kv_cache_dtype": "fp8" if cache_dtype == FP8 else "auto",
        "kv_sharing_target_layer_name": "other" if model is shares_a_cache else None,
        "num_heads": NUM_HEADS,
        "num_kv_heads": NUM_KV_HEADS,
        "head_size": HEAD_SIZE,
        "head_size_v": HEAD_SIZE,
        "_k_scale": torch.tensor(scales[0], device=NEW.device),
        "_v_scale": torch.tensor(scales[1], device=NEW.device),
    }
    layers = {"layer": (layer := SimpleNamespace(**defaults | attributes))}
    slot_mapping = {"layer": torch.tensor([9, -1, 0, 6, 7], device=NEW.device)}
    context = SimpleNamespace(
        attn_metadata=None, no_compile_layers=layers, slot_mapping=slot_mapping
    )
    config = SimpleNamespace(compilation_config=SimpleNamespace(static_forward_context=layers))
    inputs = SimpleNamespace(
        positions=NEW.randint(9, 3, NUM_TOKENS),
        cache=make_sample_cos_sin_cache(NEW, 12),
        gamma=NEW.norm_weight(HEAD_SIZE),
        other_gamma=NEW.norm_weight(HEAD_SIZE),
    )
    qkv, seen = NEW.randn_per_token((NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_SIZE), []

    def backend(module, _):
        pass_ = AttentionPrologue(config)
        pass_.kernel_plan = KernelPlan({pass_.name: Tokens()}, shapes or {})
        seen.append(pass_.rewrite(module.graph, Tokens()))
        module.graph.lint()
        module.recompile()
        seen.append(module.code)
        return module

    def run_model(qkv):
        return model(
            inputs,
            *(qkv + 0).split(
                [NUM_HEADS * HEAD_SIZE, NUM_KV_HEADS * HEAD_SIZE, NUM_KV_HEADS * HEAD_SIZE], -1
            ),
        )

    torch.compiler.reset()
    results = []
    for function in (run_model, torch.compile(run_model, backend=backend, fullgraph=True)):
        layer.kv_cache = torch.zeros(
            3, NUM_KV_HEADS, 4, 2 * HEAD_SIZE, dtype=cache_dtype, device=NEW.device
        )
        with override_forward_context(context):
            results.append((function(qkv), layer.kv_cache))
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected)
    assert results[0][1].float().any() == (model is not shares_a_cache)
    return seen


@pytest.mark.parametrize(
    "model",
    [plain, normed, offset_gamma, multi_axis, shares_a_cache, decomposed_rotary, quantized_query],
)
def test_prologue_becomes_one_op(model):
    outcome, code = run_pass(model, FP8 if model is quantized_query else torch.float32)
    assert outcome.rewrites == code.count("weft.layer_prologue") == 1
    assert not any(
        name in code for name in ("rms_norm", "rotary", "rotated", "cache_update", "neg")
    )


@pytest.mark.parametrize(
    ("model", "attributes", "reason"),
    [
        (unequal_halves, {}, "no known rotary"),
        (scaled_query, {}, "no known rotary"),
        (two_epsilons, {}, "other than a per-head RMSNorm"),
        (one_norm_over_all_heads, {}, "other than a per-head RMSNorm"),
        (key_with_two_users, {}, "read elsewhere"),
        (source_overwritten, {}, "changed in place"),
        (plain, {"impl": type("Other", (FakeAttentionImpl,), {})()}, "layout of Other"),
        (plain, {"kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2"),
        (plain, {"attn_type": "encoder_decoder"}, "decoder's"),
    ],
)
def test_unsupported_pattern_is_skipped_with_a_reason(model, attributes, reason):
    outcome, code = run_pass(model, **attributes)
    assert outcome.rewrites == 0 and "layer_prologue" not in code
    assert [reason in given for given in outcome.left_alone] == [True]


@pytest.mark.parametrize(
    ("impl_class", "reasons"),
    [
        (FlashAttentionImpl, []),
        (TritonAttentionImpl, []),
        (
            type("FlashAttentionImpl", (FlashAttentionImpl,), {}),
            ["the cache layout of FlashAttentionImpl is not supported"],
        ),
    ],
)
def test_vllm_backends_are_matched_by_exact_class(impl_class, reasons):
    impl, fake = object.__new__(impl_class), FakeAttentionImpl()
    impl.forward, impl.do_kv_cache_update = fake.forward, fake.do_kv_cache_update

    outcome, code = run_pass(plain, impl=impl)

    assert list(outcome.left_alone) == reasons
    assert outcome.rewrites == code.count("weft.layer_prologue") == (0 if reasons else 1)


def test_layer_shape_that_calibration_turned_off_is_skipped():
    shape = f"attention with {NUM_HEADS}/{NUM_KV_HEADS} heads of {HEAD_SIZE}"

    outcome, code = run_pass(plain, shapes={AttentionPrologue.name: {shape: ShapePlan("slower")}})

    assert outcome.left_alone == {"slower": 1} and "layer_prologue" not in code
