"""Creates and loads the quantized weights of an MoE layer, for `weft.quantized_experts`."""

import math
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.utils import replace_parameter, set_weight_attrs
from vllm.utils.math_utils import round_up

from vllm_weft.layers.moe.cpu import CpuExpertsMixin
from vllm_weft.layers.quantization.loading import (
    UNLOADED_SCALE,
    check_scale_loaded,
    create_scale_loader,
)
from vllm_weft.layers.quantization.scheme import Scheme
from vllm_weft.ops.weight_format import DECODE_WIDTH, MXFP4, PackedWeight, WeightFormat
from vllm_weft.selection.cpu_support import raise_unsupported


class WeftCpuQuantizedMoEMethod(CpuExpertsMixin, FusedMoEMethodBase):
    def __init__(self, scheme: Scheme, moe: Any) -> None:
        super().__init__(moe)
        self.checkpoint_scheme, self.weight_format = scheme, scheme.weight_format
        if self.weight_format == MXFP4:
            # gpt-oss's loader reads this.
            self.weight_dtype = "gpt_oss_mxfp4"
        elif moe.has_bias:
            raise_unsupported("FP8 experts with biases")
        elif self.weight_format.block_k:
            self._refine_blocks()

    def _refine_blocks(self) -> None:
        """Use blocks small enough that the up projection, and a rank's shard, starts at one."""
        dtype, block_n, block_k = self.weight_format
        size = self.moe.intermediate_size_per_partition
        block_k = math.gcd(block_k, size) if self.moe.tp_size > 1 else block_k
        self.weight_format = WeightFormat(dtype, math.gcd(block_n, size), block_k)

    def maybe_roundup_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The ranks' shards of MXFP4 weights are whole blocks, padded with zeros."""
        hidden_size, intermediate_size = super().maybe_roundup_sizes(*args, **kwargs)
        alignment = MXFP4.block_k if self.weight_format == MXFP4 else 1
        return hidden_size, round_up(intermediate_size, alignment)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        def add_parameter(name: str, tensor: Tensor, **attributes: Any) -> None:
            layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
            set_weight_attrs(getattr(layer, name), extra_weight_attrs | attributes)

        scheme, weight_format = self.checkpoint_scheme, self.weight_format
        if hidden_size % DECODE_WIDTH or intermediate_size_per_partition % DECODE_WIDTH:
            raise_unsupported(
                f"quantized experts of {intermediate_size_per_partition} x {hidden_size} on a "
                f"rank, which are not multiples of {DECODE_WIDTH}"
            )
        for name, num_rows, num_columns, per_tensor_shape in (
            ("w13", 2 * intermediate_size_per_partition, hidden_size, (num_experts, 2)),
            ("w2", hidden_size, intermediate_size_per_partition, (num_experts,)),
        ):
            shape = num_experts, num_rows, num_columns // weight_format.pack_factor
            add_parameter(f"{name}_weight", torch.zeros(shape, dtype=weight_format.dtype))
            scale_shape = weight_format.get_scale_shape(num_experts, num_rows, num_columns)
            strategy = "block" if weight_format.block_k else "channel"
            if scheme.is_per_tensor:
                scale_shape, strategy = per_tensor_shape, "tensor"
            scale = (
                torch.zeros(scale_shape, dtype=torch.uint8)
                if weight_format == MXFP4
                else torch.full(scale_shape, UNLOADED_SCALE, dtype=torch.float32)
            )
            # The shape of one of the checkpoint's projections.
            full_shape = self.moe.intermediate_size, hidden_size
            loader = create_scale_loader(
                extra_weight_attrs["weight_loader"],
                scheme.weight_format,
                weight_format,
                full_shape if name == "w13" else full_shape[::-1],
            )
            add_parameter(
                f"{name}_{scheme.scale_name}", scale, quant_method=strategy, weight_loader=loader
            )
            if self.moe.has_bias:
                add_parameter(
                    f"{name}_bias", torch.zeros(num_experts, num_rows, dtype=params_dtype)
                )
            if scheme.has_input_scale:
                add_parameter(f"{name}_input_scale", torch.ones(num_experts, dtype=torch.float32))

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        for name in ("w13", "w2"):
            weight = self.get_weight(layer, name)
            assert weight.scale is not None
            check_scale_loaded(weight.scale, layer.layer_name)
            if weight.scale.dim() < 3:
                num_experts, num_rows, _ = weight.shape
                scale = weight.scale.view(num_experts, -1, 1)
                scale = scale.repeat_interleave(num_rows // scale.shape[1], 1)
                replace_parameter(layer, f"{name}_{self.checkpoint_scheme.scale_name}", scale)

    def get_weight(self, layer: Any, name: str) -> PackedWeight:
        return PackedWeight(
            getattr(layer, f"{name}_weight"),
            getattr(layer, f"{name}_{self.checkpoint_scheme.scale_name}"),
            getattr(layer, f"{name}_bias") if self.moe.has_bias else None,
            self.weight_format.block_n,
            self.weight_format.block_k,
        )

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """With none, vLLM's runner leaves the activations unquantized."""
