"""FlashAttention, with `weft.decode_attention` for small decode batches."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadata,
)

from vllm_weft.ops.decode_attention import decode_attention, get_unsupported_shape_reason
from vllm_weft.report.records import Tokens
from vllm_weft.selection.features.attention_prologue import (
    AttentionPrologue,
    PrologueCompatible,
    describe_heads,
)
from vllm_weft.selection.features.decode_attention import DecodeAttention
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import Selection, to_range


class WeftFlashAttention(FlashAttentionImpl, PrologueCompatible):
    decode_range = range(0)
    _calls_flash_attention_directly = False

    @property
    def shape(self) -> str:
        window = self.sliding_window[0] + 1
        return describe_heads(self) + (f" and a window of {window}" if window else "")

    def select_kernels(self, config: VllmConfig, plan: KernelPlan) -> dict[str, Selection]:
        reason = self._get_unsupported_feature_reason() or get_unsupported_shape_reason(
            self.num_heads, self.num_kv_heads, self.head_size
        )
        name = DecodeAttention.name
        return {name: plan.select_for_layer(name, self.shape, reason or Tokens())}

    def bind_kernels(self, config: VllmConfig, plan: KernelPlan) -> None:
        self.decode_range = to_range(self.select_kernels(config, plan)[DecodeAttention.name])
        self._decode_attention = decode_attention.bind_lazily()
        # The prologue has more launch overhead than vLLM's KV write. A direct call offsets that.
        self._calls_flash_attention_directly = (
            not self._get_unsupported_feature_reason()
            and self.vllm_flash_attn_version == 3
            and plan.is_enabled(AttentionPrologue.name)
        )

    def _get_unsupported_feature_reason(self) -> str | None:
        if self.attn_type != AttentionType.DECODER:
            return "it is not a decoder's self-attention"
        if self.kv_cache_dtype not in ("auto", "bfloat16", "float16"):
            return f"kv_cache_dtype={self.kv_cache_dtype} is not supported"
        if self.alibi_slopes is not None or self.sinks is not None or self.logits_soft_cap:
            return "alibi_slopes, sinks and logits_soft_cap are not supported"
        if self.dcp_world_size > 1 or self.pcp_world_size > 1:
            return "context parallelism is not supported"
        return None

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FlashAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        is_quantizing = output_scale is not None or output_block_scale is not None
        if attn_metadata and _is_causal(attn_metadata) and not is_quantizing:
            if self._is_small_decode(attn_metadata):
                self.run_decode(self._decode_attention, output, query, kv_cache, attn_metadata)
                return output
            if self._calls_flash_attention_directly:
                self._run_flash_attention(output, query, kv_cache, attn_metadata)
                return output
        outputs = output, output_scale, output_block_scale
        super().forward(layer, query, key, value, kv_cache, attn_metadata, *outputs)
        return output

    def _is_small_decode(self, metadata: FlashAttentionMetadata) -> bool:
        """The kernel is also correct for longer queries, with which a captured graph may replay."""
        num_reqs = metadata.query_start_loc.shape[0] - 1
        batch_size = max(metadata.num_actual_tokens, num_reqs)
        return metadata.max_query_len == 1 and batch_size in self.decode_range

    def run_decode(
        self,
        op: Callable[..., Any],
        output: Tensor,
        query: Tensor,
        kv_cache: Tensor,
        metadata: FlashAttentionMetadata,
    ) -> None:
        num_tokens, num_reqs = metadata.num_actual_tokens, metadata.query_start_loc.shape[0] - 1
        op(
            output[:num_tokens],
            query[:num_tokens],
            kv_cache,
            metadata.block_table[:num_reqs],
            metadata.query_start_loc,
            metadata.seq_lens[:num_reqs],
            self.scale,
            self.sliding_window[0] + 1,
            True,
        )

    def _run_flash_attention(
        self, output: Tensor, query: Tensor, kv_cache: Tensor, metadata: FlashAttentionMetadata
    ) -> None:
        if (num_tokens := metadata.num_actual_tokens) != query.shape[0]:
            output, query = output[:num_tokens], query[:num_tokens]
        key_and_value_caches = kv_cache.transpose(1, 2).chunk(2, -1)
        fa_utils.flash_attn_varlen_func(
            query,
            *map(canonicalize_singleton_dim_strides, key_and_value_caches),
            metadata.max_query_len,
            metadata.query_start_loc,
            metadata.max_seq_len,
            seqused_k=metadata.seq_lens,
            softmax_scale=self.scale,
            causal=True,
            window_size=self.sliding_window,
            block_table=metadata.block_table,
            out=output,
            scheduler_metadata=metadata.scheduler_metadata,
            num_splits=metadata.max_num_splits,
            fa_version=self.vllm_flash_attn_version,
        )


def _is_causal(metadata: FlashAttentionMetadata) -> bool:
    return (
        metadata.causal is True
        and metadata.mm_prefix_query_range_tensor is None
        and metadata.rswa_prefix_lens is None
    )


class WeftFlashAttentionBackend(FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[WeftFlashAttention]:
        return WeftFlashAttention
