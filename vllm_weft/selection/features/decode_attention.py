"""Attention for small decode batches on a GPU."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vllm_weft.ops.decode_attention import MAX_TOKENS, decode_attention
from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.feature import Feature, Kind, LoadedModel, Probe
from vllm_weft.selection.features import probing
from vllm_weft.selection.features.requirements import MAX_DECODE_TOKENS, get_gpu_kernel_reason
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Each call attends to a short and to a long context, within --max-model-len.
_SEQ_LENS = (250, 4090)
# The calls rotate through a KV cache of up to this size, which exceeds the L2 cache.
_CACHE_BYTES = 256 << 20


class DecodeAttention(Feature):
    name, kind, ops = "decode_attention", Kind.LAYER, (decode_attention,)
    no_layer_reason = "no layer uses vLLM's FlashAttention backend"

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        if reason := get_gpu_kernel_reason(
            config, forced, decode_attention, needs_cuda_graphs=True
        ):
            return reason
        if not forced and not config.compilation_config.cudagraph_mode.has_full_cudagraphs():
            return "it is faster only where attention replays from CUDA graphs"
        return Tokens(1, min(MAX_DECODE_TOKENS, MAX_TOKENS))

    def create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe]:
        for (shape, tokens), layers in probing.group_kernel_layers(model, plan, self.name).items():
            create_case = functools.partial(_create_case, model, layers[0], len(layers))
            yield Probe(shape, tokens, probing.list_token_counts(model, tokens, 2), create_case)


def _create_metadata(model: LoadedModel, impl: Any, block_table: Tensor, seq_len: int) -> Any:
    """A decode step's metadata, as vLLM builds it for a CUDA graph."""
    from vllm.v1.attention.backends import fa_utils
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata

    config, num_reqs = model.config, len(block_table)
    metadata = FlashAttentionMetadata(
        num_actual_tokens=num_reqs,
        max_query_len=1,
        query_start_loc=torch.arange(num_reqs + 1, dtype=torch.int32, device=block_table.device),
        max_seq_len=config.model_config.max_model_len,
        seq_lens=block_table.new_full((num_reqs,), seq_len),
        block_table=block_table,
        slot_mapping=block_table.new_empty(0),
    )
    if impl.vllm_flash_attn_version != 3:
        return metadata
    num_splits = config.attention_config.flash_attn_max_num_splits_for_cuda_graph
    schedule = fa_utils.get_scheduler_metadata(
        batch_size=num_reqs,
        max_seqlen_q=1,
        max_seqlen_k=metadata.max_seq_len,
        num_heads_q=impl.num_heads,
        num_heads_kv=impl.num_kv_heads,
        headdim=impl.head_size,
        cache_seqlens=metadata.seq_lens,
        qkv_dtype=config.model_config.dtype,
        cu_seqlens_q=metadata.query_start_loc,
        page_size=config.cache_config.block_size,
        causal=True,
        window_size=impl.sliding_window,
        num_splits=num_splits,
    )
    return replace(metadata, scheduler_metadata=schedule, max_num_splits=num_splits)


def _create_case(
    model: LoadedModel, layer: Any, num_layers: int, num_tokens: int, variant: str
) -> Case:
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    builder, impl = probing.CaseBuilder(model, num_tokens), layer.impl
    block_size = model.config.cache_config.block_size
    max_model_len = model.config.model_config.max_model_len
    seq_lens = [min(seq_len, max_model_len - 1) for seq_len in _SEQ_LENS]
    num_blocks = -(-max(seq_lens) // block_size)
    block_bytes = block_size * layer.num_kv_heads * 2 * layer.head_size * builder.dtype.itemsize
    num_copies = max(min(_CACHE_BYTES // (num_tokens * num_blocks * block_bytes), num_layers), 1)
    kv_cache = builder.create_kv_cache(num_copies * num_tokens * num_blocks, layer, block_size)
    block_tables = torch.nn.functional.pad(
        builder.create_indices(len(kv_cache), torch.int32).view(num_copies, num_tokens, -1),
        (0, -(-max_model_len // block_size) - num_blocks),
    )
    steps = [[_create_metadata(model, impl, table, n) for n in seq_lens] for table in block_tables]
    query = builder.randn_per_token(layer.num_heads, layer.head_size)

    def run_op(op: Any, index: int) -> list[Tensor]:
        outputs = [torch.empty_like(query) for _ in seq_lens]
        for output, metadata in zip(outputs, steps[index % num_copies], strict=True):
            impl.run_decode(op, output, query, kv_cache, metadata)
        return outputs

    def run_baseline(index: int) -> list[Tensor]:
        inputs = impl, layer, query, query, query, kv_cache
        return [
            FlashAttentionImpl.forward(*inputs, metadata, torch.empty_like(query))
            for metadata in steps[index % num_copies]
        ]

    return builder.build(
        functools.partial(run_op, decode_attention),
        functools.partial(run_op, decode_attention.reference, 0),
        run_baseline,
    )
