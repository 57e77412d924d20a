"""Baseline implementations of the ops. Each takes the op's arguments or returns NotImplemented.

A `build_native_*` function builds vLLM's PyTorch form, applying `wrap` to its compilable part.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import ir

from vllm_weft.compat.benchmark_imports import get_view_base, mark_dynamic, vllm_ops

_rms_norm, _add_norm, _rotary = (
    op.impls["native"].impl_fn
    for op in (ir.ops.rms_norm, ir.ops.fused_add_rms_norm, ir.ops.rotary_embedding)
)
Function = Callable[..., Any]
Wrap = Callable[[Function], Function]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_ONE = torch.ones((), device=DEVICE)
NUM_COMPILE_TOKENS = 8192
_FP8 = torch.float8_e4m3fn


def compile_like_vllm(function: Function) -> Function:
    """Compile with Inductor as vLLM does: once for all token counts, without guards."""
    options: dict[str, Any] = {
        "combo_kernels": _ONE.is_cuda,
        "benchmark_combo_kernel": _ONE.is_cuda,
        "guard_filter_fn": lambda guards: [False] * len(guards),
    }
    compiled = torch.compile(function, dynamic=False, fullgraph=True, options=options)
    is_first = True

    def run(*args: Any) -> Any:
        nonlocal is_first
        if is_first:
            is_first = False
            for x in args:
                if isinstance(x, torch.Tensor) and x.shape[0] == NUM_COMPILE_TOKENS:
                    mark_dynamic(x, 0)
        return compiled(*args)

    return run


def build_native_add_norm(wrap: Wrap) -> Function:
    return wrap(lambda x, residual, gamma, epsilon=1e-6: _add_norm(x, residual, gamma, epsilon))


def run_vllm_add_norm(x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> None:
    vllm_ops.fused_add_rms_norm(x, residual, gamma, epsilon)


def run_liger_add_norm(x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> None:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    fused_add_rms_norm_forward(x, residual, gamma, epsilon, 0.0, "llama")


def build_native_rotary(wrap: Wrap) -> Function:
    return wrap(_rotary)


def run_vllm_rotary(*args: Any) -> None:
    vllm_ops.rotary_embedding(*args)


def run_liger_rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    from liger_kernel.ops.rope import rope_forward

    cos, sin = (half.repeat(1, 2) for half in cos_sin_cache[positions].chunk(2, -1))
    rope_forward(
        *(x.unflatten(1, (-1, head_size)).transpose(0, 1)[None] for x in (query, key)), cos, sin
    )


class PrologueArguments:
    """`attention_prologue`'s arguments by name."""

    def __init__(self, *args: Any) -> None:
        self.query, self.key, self.value, *self.gammas, _, self.epsilon = args[2:9]
        self.positions, self.cos_sin_cache, self.is_neox = args[9:12]
        self.kv_cache, self.slot_mapping = args[14:16]
        _, self.num_heads, self.head_size = self.query.shape

    def split_kv_cache(self) -> Any:
        return self.kv_cache.transpose(1, 2).split(self.head_size, -1)

    def update_kv_cache(self, key: Tensor) -> None:
        if _ONE.is_cuda:
            vllm_ops.reshape_and_cache_flash(
                key, self.value, *self.split_kv_cache(), self.slot_mapping, "auto", _ONE, _ONE
            )
        else:
            block_size = self.kv_cache.shape[2]
            self.kv_cache[self.slot_mapping // block_size, :, self.slot_mapping % block_size] = (
                torch.cat((key, self.value), -1)
            )


def _normalize_and_rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    query_gamma: Tensor | None,
    key_gamma: Tensor | None,
    epsilon: float,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> Any:
    if query_gamma is not None:
        query, key = _rms_norm(query, query_gamma, epsilon), _rms_norm(key, key_gamma, epsilon)
    return _rotary(positions, query, key, query.shape[2], cos_sin_cache, is_neox)


def build_native_prologue(wrap: Wrap) -> Function:
    """vLLM's default, in which the KV-cache update is a separate kernel outside the graph."""
    norm_and_rotate = wrap(_normalize_and_rotate)

    def run(*args: Any) -> Any:
        prologue = PrologueArguments(*args)
        _, key = norm_and_rotate(
            prologue.positions,
            prologue.query,
            prologue.key,
            *prologue.gammas,
            prologue.epsilon,
            prologue.cos_sin_cache,
            prologue.is_neox,
        )
        prologue.update_kv_cache(key)

    return run


def run_vllm_prologue(*args: Any) -> None:
    """vLLM's opt-in fused QK-norm and rotary (or rotary alone), then its KV-cache update."""
    prologue = PrologueArguments(*args)
    num_kv_heads = prologue.key.shape[1]
    if prologue.gammas[0] is None:
        vllm_ops.rotary_embedding(
            prologue.positions,
            prologue.query,
            prologue.key,
            prologue.head_size,
            prologue.cos_sin_cache,
            prologue.is_neox,
        )
    else:
        vllm_ops.fused_qk_norm_rope(
            get_view_base(prologue.query).flatten(1),
            prologue.num_heads,
            num_kv_heads,
            num_kv_heads,
            prologue.head_size,
            prologue.epsilon,
            *prologue.gammas,
            prologue.cos_sin_cache,
            prologue.is_neox,
            prologue.positions,
        )
    prologue.update_kv_cache(prologue.key)


def run_vllm_fused_prologue(*args: Any) -> Any:
    prologue = PrologueArguments(*args)
    if prologue.gammas[0] is None:
        return NotImplemented
    shape = (
        prologue.num_heads,
        prologue.key.shape[1],
        prologue.head_size,
        prologue.cos_sin_cache.shape[1],
    )
    return vllm_ops.fused_qknorm_rope_cache(
        get_view_base(prologue.query).flatten(1),
        *prologue.gammas,
        prologue.cos_sin_cache,
        prologue.positions,
        prologue.slot_mapping,
        *prologue.split_kv_cache(),
        *shape,
        prologue.epsilon,
    )


def _normalize_and_quantize(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor,
    epsilon: float,
    group_size: int = 0,
    alignment: int = 0,
) -> Any:
    y, residual_out = _add_norm(x, residual, gamma, epsilon)
    y = y.unflatten(1, (-1, group_size or x.shape[1]))
    scales = (y.abs().amax(2, keepdim=True).float() / 448).clamp(min=1 / (448 * 512))
    return (y.float() * scales.reciprocal()).clamp(-448, 448).to(_FP8), scales, residual_out


def build_native_norm_fp8(wrap: Wrap) -> Function:
    return wrap(_normalize_and_quantize)


def run_vllm_norm_fp8(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor,
    epsilon: float,
    group_size: int = 0,
    alignment: int = 0,
) -> Any:
    if not group_size:
        return vllm_ops.rms_norm_dynamic_per_token_quant(x, gamma, epsilon, _FP8, None, residual)
    return vllm_ops.rms_norm_per_block_quant(
        x, gamma, epsilon, _FP8, [1, group_size], None, residual, bool(alignment)
    )
