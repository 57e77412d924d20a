"""vLLM's MLA interface over `weft.paged_attention`, with absorbed weights for every token.

A cache entry holds the rotary key and then the latent vector, which is also the value.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import split_kv_b_proj
from vllm.v1.attention.backend import AttentionBackend, MLAAttentionImpl

from vllm_weft.layers.attention.cpu import (
    WeftCpuAttentionMetadata,
    WeftCpuAttentionMetadataBuilder,
    WeftCpuBackend,
)
from vllm_weft.ops.batched_linear import batched_linear
from vllm_weft.ops.paged_attention import paged_attention, write_kv_cache
from vllm_weft.selection.cpu_support import raise_unsupported
from vllm_weft.selection.features.cpu_graph import ReplayableAttention


class WeftCpuMLAMetadata(WeftCpuAttentionMetadata):
    """Counts every request as a prefill, so that vLLM passes the whole batch to `forward_mha`.

    For decodes, vLLM would absorb the weights with `torch.bmm`, which is slow in 16-bit dtypes.
    """

    num_decodes = num_decode_tokens = 0

    @property
    def num_prefills(self) -> int:
        return self.seq_lens.shape[0]


class WeftCpuMLAMetadataBuilder(WeftCpuAttentionMetadataBuilder):
    metadata_class: ClassVar = WeftCpuMLAMetadata


class WeftCpuMLA(MLAAttentionImpl, ReplayableAttention):
    weft_ops = paged_attention, batched_linear

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: torch.nn.Module,
        **unknown: Any,
    ) -> None:
        if options := [name for name, value in unknown.items() if value]:
            raise_unsupported(f"MLA with {', '.join(options)}")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_lora_rank, self.v_head_dim = kv_lora_rank, v_head_dim
        self.qk_nope_head_dim, self.qk_rope_head_dim = qk_nope_head_dim, qk_rope_head_dim
        self.kv_b_proj = kv_b_proj

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        sizes = self.kv_lora_rank, self.num_heads, self.qk_nope_head_dim, self.v_head_dim
        w_uk, w_uv = split_kv_b_proj(self.kv_b_proj, act_dtype, *sizes)
        # Both are [num_heads, out_features, in_features]. Only the first needs a transposed copy.
        self._w_uk = w_uk.detach().transpose(0, 1).contiguous()
        self._w_uv = w_uv.detach().permute(1, 2, 0)
        if not self._w_uv[0].is_contiguous():  # A quantization method may store it transposed.
            self._w_uv = self._w_uv.contiguous()

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: WeftCpuMLAMetadata,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        rope_size, nope_size = self.qk_rope_head_dim, self.qk_nope_head_dim
        query = q.new_empty((*q.shape[:2], self.head_size))
        query[..., :rope_size].copy_(q[..., nope_size:])
        batched_linear.overload(query[..., rope_size:], q[..., :nope_size], self._w_uk)
        latent = q.new_empty((*q.shape[:2], self.kv_lora_rank))
        paged_attention.overload(
            latent,
            query,
            kv_c_and_k_pe_cache.unsqueeze(1),
            attn_metadata.block_table,
            attn_metadata.query_start_loc,
            attn_metadata.seq_lens,
            self.scale,
            causal=attn_metadata.causal,
            window=0,
            soft_cap=0.0,
            alibi_slopes=None,
            sinks=None,
        )
        batched_linear.overload(output.view(*q.shape[:2], self.v_head_dim), latent, self._w_uv)

    def forward_mqa(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("vLLM called forward_mqa, although the metadata has num_decode_tokens=0")

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *_: Any
    ) -> None:
        if kv_cache.numel():  # It is empty in vLLM's profiling run.
            latent = kv_c_normed.unsqueeze(1)
            write_kv_cache.overload(kv_cache.unsqueeze(1), k_pe, latent, slot_mapping)


class WeftCpuMLABackend(AttentionBackend):
    supported_dtypes: ClassVar = WeftCpuBackend.supported_dtypes
    supported_kv_cache_dtypes: ClassVar = WeftCpuBackend.supported_kv_cache_dtypes
    supported_kv_cache_layouts = WeftCpuBackend.supported_kv_cache_layouts
    get_name = staticmethod(WeftCpuBackend.get_name)

    @staticmethod
    def get_impl_cls() -> type[WeftCpuMLA]:
        return WeftCpuMLA

    @staticmethod
    def get_builder_cls() -> type[WeftCpuMLAMetadataBuilder]:
        return WeftCpuMLAMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True
