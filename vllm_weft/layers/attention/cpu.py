"""vLLM's attention interface over `weft.paged_attention`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from vllm_weft.ops.paged_attention import paged_attention, write_kv_cache
from vllm_weft.selection.cpu_support import raise_unsupported
from vllm_weft.selection.features.attention_prologue import PrologueCompatible
from vllm_weft.selection.features.cpu_graph import ReplayableAttention

_UNCACHED_ATTENTION_TYPES = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


@dataclass
class WeftCpuAttentionMetadata:
    """One step's requests. vLLM reads and replaces fields by these names."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


class WeftCpuAttentionMetadataBuilder(AttentionMetadataBuilder[WeftCpuAttentionMetadata]):
    metadata_class: ClassVar = WeftCpuAttentionMetadata

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> WeftCpuAttentionMetadata:
        common = common_attn_metadata
        return self.metadata_class(
            common.num_actual_tokens,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            common.causal,
        )


class WeftCpuAttention(AttentionImpl, PrologueCompatible, ReplayableAttention):
    weft_ops = (paged_attention,)

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        if options := [name for name, value in unknown.items() if value]:
            raise_unsupported(f"attention with {', '.join(options)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.attn_type = attn_type
        self.sinks = sinks
        self._sliding_window = sliding_window or 0
        self._logits_soft_cap = float(logits_soft_cap or 0)
        self._alibi_slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: WeftCpuAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        metadata = attn_metadata
        if metadata is None:  # vLLM's profiling run
            return output.zero_()
        block_table, seq_lens = metadata.block_table, metadata.seq_lens
        if self.attn_type in _UNCACHED_ATTENTION_TYPES:
            # This step's own keys and values, as a cache with one token in each block.
            kv_cache = torch.cat((key, value), -1)[:, :, None]
            seq_lens = metadata.query_start_loc.diff()
            offsets = torch.arange(int(seq_lens.max()), dtype=torch.int32)
            block_table = metadata.query_start_loc[:-1, None] + offsets
        paged_attention.overload(
            output,
            query,
            kv_cache,
            block_table,
            metadata.query_start_loc,
            seq_lens,
            self.scale,
            metadata.causal and self.attn_type == AttentionType.DECODER,
            self._sliding_window,
            self._logits_soft_cap,
            self._alibi_slopes,
            None if self.sinks is None else self.sinks.float(),
        )
        return output

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
    ) -> None:
        if self.attn_type not in _UNCACHED_ATTENTION_TYPES:
            write_kv_cache.overload(kv_cache, key, value, slot_mapping)


class WeftCpuBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto"]
    # Each head's tokens are adjacent within a block, so that decoding reads memory in order.
    supported_kv_cache_layouts = CPUAttentionBackend.supported_kv_cache_layouts
    supports_attn_type = CPUAttentionBackend.supports_attn_type

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[WeftCpuAttention]:
        return WeftCpuAttention

    @staticmethod
    def get_builder_cls() -> type[WeftCpuAttentionMetadataBuilder]:
        return WeftCpuAttentionMetadataBuilder

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True
