"""Qwen's gated delta net on `weft.causal_conv1d` and `weft.gated_delta_rule`."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.utils.torch_utils import LayerNameType, direct_register_custom_op
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from vllm_weft.compat import vllm_cpu_layers
from vllm_weft.compat.vllm_layers import resolve_layer_name
from vllm_weft.layers.registry import replace_layer
from vllm_weft.ops.gated_delta_net import causal_conv1d, gated_delta_rule
from vllm_weft.ops.registry import LIBRARY
from vllm_weft.selection.cpu_support import raise_unsupported


@dataclass
class WeftCpuGDNMetadata:
    state_indices: Tensor
    query_start_loc: Tensor
    has_initial_state: Tensor


class WeftCpuGDNMetadataBuilder(AttentionMetadataBuilder[WeftCpuGDNMetadata]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> WeftCpuGDNMetadata:
        common = common_attn_metadata
        # With prefix caching, the runner has copied each state to the block of its last token.
        blocks = mamba_get_block_table_tensor(
            common.block_table_tensor,
            common.seq_lens,
            self.kv_cache_spec,
            self.vllm_config.cache_config.enable_prefix_caching,
            num_speculative_blocks=0,
        )
        has_initial_state = common.seq_lens > common.query_start_loc.diff()
        return WeftCpuGDNMetadata(
            blocks[:, 0].contiguous(), common.query_start_loc, has_initial_state
        )


class WeftCpuGDNBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[WeftCpuGDNMetadataBuilder]:
        return WeftCpuGDNMetadataBuilder


class WeftCpuGatedDeltaNet(QwenGatedDeltaNetAttention):
    weft_ops = causal_conv1d, gated_delta_rule

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.activation not in ("silu", "swish"):
            raise_unsupported(f"a gated delta net with hidden_act={self.activation}")
        vllm_cpu_layers.disable_weight_packing(self.conv1d)
        self.qkv_sizes = [size // self.tp_size for size in (self.key_dim,) * 2 + (self.value_dim,)]

    def get_attn_backend(self) -> type[WeftCpuGDNBackend]:
        return WeftCpuGDNBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """The ops save only a step's final state, so the scheduler must split prefills."""

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        """vLLM copies only whole slots, so the order of a slot's elements is the ops' choice."""
        super().bind_kv_cache(kv_cache)
        conv_state, recurrent_state = self.kv_cache
        num_slots, num_heads = recurrent_state.shape[:2]
        self.conv_state = conv_state.view(num_slots, self.conv_kernel_size - 1, -1)
        self.recurrent_state = recurrent_state.view(num_slots, num_heads, self.head_k_dim, -1)

    def forward_cpu(self, hidden_states: Tensor) -> Tensor:
        qkvz, ba = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        if self.gqa_interleaved_layout:
            *parts, z, b, a = self.fix_query_key_value_ordering(qkvz, ba)
            qkv = torch.cat([part.flatten(1) for part in parts], 1)
        else:
            qkv, z = qkvz.split([sum(self.qkv_sizes), self.qkv_sizes[2]], 1)
            z, (b, a) = z.unflatten(1, (-1, self.head_v_dim)), self.split_ba(ba)
        layer_name = vllm_cpu_layers.encode_layer_name(self.prefix)
        out = torch.ops.weft.layer_gated_delta_net(qkv, a, b, z.shape[2], layer_name)
        output: Tensor = self.out_proj(self.norm(out, z).flatten(1))[0]
        return output

    def advance_state(
        self, out: Tensor, qkv: Tensor, a: Tensor, b: Tensor, metadata: WeftCpuGDNMetadata
    ) -> None:
        requests = metadata.state_indices, metadata.query_start_loc, metadata.has_initial_state
        convolved = qkv.new_empty(qkv.shape)
        causal_conv1d.overload(convolved, qkv, self.conv1d.weight[:, 0], self.conv_state, *requests)
        query, key, value = convolved.split(self.qkv_sizes, 1)
        gated_delta_rule.overload(
            out,
            query.unflatten(1, (-1, self.head_k_dim)),
            key.unflatten(1, (-1, self.head_k_dim)),
            value.unflatten(1, (-1, self.head_v_dim)),
            a,
            b,
            self.A_log,
            self.dt_bias,
            self.recurrent_state,
            *requests,
        )


def _allocate_output(qkv: Tensor, a: Tensor, b: Tensor, head_v_dim: int, *_: Any) -> Tensor:
    """Zeros, which remain in padding rows and in vLLM's profiling run."""
    return qkv.new_zeros((*a.shape, head_v_dim))


def layer_gated_delta_net(
    qkv: Tensor, a: Tensor, b: Tensor, head_v_dim: int, layer_name: LayerNameType
) -> Tensor:
    """The layer's convolution and recurrence, on its state and the step's requests."""
    context, name = get_forward_context(), resolve_layer_name(layer_name)
    out = _allocate_output(qkv, a, b, head_v_dim)
    if context.attn_metadata is not None:
        context.no_compile_layers[name].advance_state(out, qkv, a, b, context.attn_metadata[name])
    return out


@functools.cache
def register_layers() -> None:
    direct_register_custom_op(
        layer_gated_delta_net.__name__,
        layer_gated_delta_net,
        fake_impl=_allocate_output,
        target_lib=LIBRARY,
        tags=(torch.Tag.needs_exact_strides,),
    )
    replace_layer(QwenGatedDeltaNetAttention, WeftCpuGatedDeltaNet)
