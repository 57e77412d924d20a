"""Parts of a decoder layer as lists of calls, on vllm-weft's kernels or on stock vLLM's.

With `rotate`, successive calls use different weights, as successive layers do.
"""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional
from vllm.platforms import current_platform
from vllm.utils.flashinfer import has_flashinfer
from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

from vllm_weft.layers.moe.support import W13_LAYOUTS
from vllm_weft.ops import OPS
from vllm_weft.ops.samples import Inputs
from vllm_weft.selection.calibration.timing import get_num_input_copies

Calls = list[Callable[[], object]]


def _make_inputs(num_tokens: int) -> Inputs:
    return Inputs(num_tokens, torch.bfloat16, "cuda")


def get_stock_kernel_name(part: str) -> str:
    """What the calls of `build_{part}_calls` run with `stock`."""
    if part == "experts":
        return "FlashInfer CuTe DSL" if _uses_flashinfer_experts() else "vLLM's Triton"
    return "cuBLAS" if part == "projection" else f"FlashAttention {get_flash_attn_version()}"


def _uses_flashinfer_experts() -> bool:
    return bool(has_flashinfer() and current_platform.is_device_capability_family(90))


def build_sample_calls(op: str, sample: str, num_tokens: int, rotate: bool) -> Calls:
    num_copies = get_num_input_copies(num_tokens * 16384) if rotate else 1
    calls = [
        functools.partial(OPS[op], *OPS[op].samples[sample](_make_inputs(num_tokens)))
        for _ in range(num_copies)
    ]
    return calls * -(-8 // num_copies)


def build_projection_calls(
    out_features: int,
    in_features: int,
    kind: str,
    num_tokens: int,
    rotate: bool,
    stock: bool = False,
) -> Calls:
    """`kind` is plain, norm, router or gated. `stock` always times the cuBLAS call alone."""
    inputs = _make_inputs(num_tokens)
    norm = (
        (None, None, None)
        if kind == "plain"
        else (1e-6, inputs.norm_weight(in_features), inputs.randn_per_token(in_features))
    )
    args = None, "silu" if kind == "gated" else None, *norm, kind == "router", True
    x = inputs.randn_per_token(in_features)
    num_copies = get_num_input_copies(out_features * in_features * 2) if rotate else 1
    weights = [inputs.randn(out_features, in_features, scale=0.02) for _ in range(num_copies)] * -(
        -32 // num_copies
    )
    if stock:
        return [functools.partial(functional.linear, x, w) for w in weights]
    return [functools.partial(OPS["norm_linear"], x, w, *args) for w in weights]


@functools.lru_cache(1)
def _make_expert_weights(
    num_experts: int, hidden_size: int, intermediate_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = _make_inputs(0)
    return inputs.randn(num_experts, 2 * intermediate_size, hidden_size, scale=0.02), inputs.randn(
        num_experts, hidden_size, intermediate_size, scale=0.02
    )


def build_experts_calls(
    num_experts: int,
    top_k: int,
    hidden_size: int,
    intermediate_size: int,
    num_tokens: int,
    rotate: bool,
    stock: bool = False,
) -> Calls:
    """From the router's logits to the summed output, in the layout of vLLM's default backend.

    On Hopper with FlashInfer that is its CuTe DSL backend, tuned here for this token count.
    """
    inputs = _make_inputs(num_tokens)
    weights = _make_expert_weights(num_experts, hidden_size, intermediate_size)
    x = inputs.randn_per_token(hidden_size)

    backend = "FLASHINFER_CUTEDSL" if _uses_flashinfer_experts() else "TRITON"

    def run_layer(logits: torch.Tensor, tune: bool = False) -> None:
        if not stock:
            routing = OPS["route"](logits, top_k)
            OPS["experts"](x, *routing, *weights, "silu", None, *W13_LAYOUTS[backend])
            return
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
        from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

        topk_weights, topk_ids, _ = fused_topk(x, logits, top_k, True)
        if backend == "TRITON":
            fused_experts(x, *weights, topk_weights, topk_ids)
            return
        import flashinfer

        with flashinfer.autotune(tune, tuning_buckets=(num_tokens,)):
            flashinfer.cute_dsl_fused_moe_bf16(
                x, topk_ids, topk_weights, *weights, num_experts, top_k, use_fused_finalize=False
            )

    torch.manual_seed(0)
    logits = [
        inputs.randn_per_token(num_experts)
        for _ in range((16 if num_tokens < 64 else 2) if rotate else 1)
    ]
    if num_tokens == 1:  # No expert twice in a row, or it would be in the cache.
        for step, layer_logits in enumerate(logits):
            layer_logits[:, step * top_k % num_experts :][:, :top_k] += 9
    if stock:
        run_layer(logits[0], tune=True)
    return [functools.partial(run_layer, layer_logits) for layer_logits in logits]


def build_attention_calls(
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    seq_len: int,
    num_tokens: int,
    rotate: bool,
    stock: bool = False,
) -> Calls:
    inputs, max_num_blocks = _make_inputs(num_tokens), -(-seq_len // 16)
    block_table = (
        torch.randperm(num_tokens * max_num_blocks, device="cuda")
        .int()
        .view(num_tokens, max_num_blocks)
    )
    query_start_loc = torch.arange(num_tokens + 1, device="cuda").int()
    seq_lens = torch.full_like(query_start_loc[1:], seq_len)
    num_copies = (
        get_num_input_copies(num_tokens * seq_len * num_kv_heads * head_size * 4) if rotate else 1
    )
    caches = [
        inputs.randn(num_tokens * max_num_blocks, 16, num_kv_heads, 2 * head_size)
        for _ in range(num_copies)
    ]
    out, query = (
        inputs.randn_per_token(num_heads, head_size),
        inputs.randn_per_token(num_heads, head_size),
    )
    if not stock:
        batch = block_table, query_start_loc, seq_lens, 0.1, 0, True
        return [
            functools.partial(OPS["decode_attention"], out, query, kv.transpose(1, 2), *batch)
            for kv in caches
        ]
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    options = {"cu_seqlens_q": query_start_loc, "causal": True}
    if (fa_version := get_flash_attn_version()) == 3:  # As vLLM captures it in a CUDA graph.
        options["num_splits"] = 32
        sizes = num_tokens, 1, seq_len, num_heads, num_kv_heads, head_size
        options["scheduler_metadata"] = get_scheduler_metadata(
            *sizes, seq_lens, page_size=16, **options
        )
    flash = functools.partial(
        flash_attn_varlen_func,
        max_seqlen_q=1,
        max_seqlen_k=seq_len,
        seqused_k=seq_lens,
        block_table=block_table,
        out=out,
        fa_version=fa_version,
        **options,
    )
    return [functools.partial(flash, query, *kv.split(head_size, -1)) for kv in caches]
