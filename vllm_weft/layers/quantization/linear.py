"""vLLM's linear layers on `weft.quantized_linear`."""

import math
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.parameter import (
    BlockQuantScaleParameter,
    ChannelQuantScaleParameter,
    PerTensorScaleParameter,
)
from vllm.model_executor.utils import replace_parameter

from vllm_weft.layers.quantization.loading import check_scale_loaded, create_scale_loader
from vllm_weft.layers.quantization.scheme import Scheme
from vllm_weft.ops.quantized_linear import quantized_linear
from vllm_weft.ops.weight_format import DECODE_WIDTH, WeightFormat
from vllm_weft.selection.cpu_support import raise_unsupported


@register_weight_loader_v2_supported_method
class WeftCpuFp8LinearMethod(LinearMethodBase):
    weft_ops = (quantized_linear,)

    def __init__(self, scheme: Scheme, prefix: str) -> None:
        self.prefix, self.checkpoint_scheme = prefix, scheme
        self.scale_name = scheme.scale_name

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        in_features, sizes = input_size_per_partition, output_partition_sizes
        weight_format = self._choose_format(in_features, sizes, input_size, output_size)
        _, self.block_n, self.block_k = weight_format
        # vLLM's loaders and layers read these.
        layer.logical_widths, layer.input_size_per_partition = sizes, in_features
        layer.weight_block_size = [self.block_n, self.block_k] if self.block_k else None

        loader = extra_weight_attrs["weight_loader"]
        scale_class = BlockQuantScaleParameter if self.block_k else ChannelQuantScaleParameter
        if self.checkpoint_scheme.is_per_tensor:
            scale_class = PerTensorScaleParameter
        layer.weight = fp8_utils.create_fp8_weight_parameter(sum(sizes), in_features, loader)
        scale_loader = create_scale_loader(
            loader, self.checkpoint_scheme.weight_format, weight_format, (output_size, input_size)
        )
        scale = fp8_utils.create_fp8_scale_parameter(
            scale_class, sizes, in_features, layer.weight_block_size, scale_loader
        )
        layer.register_parameter(self.scale_name, scale)
        if self.checkpoint_scheme.has_input_scale:
            layer.input_scale = fp8_utils.create_fp8_input_scale(sizes, loader)

    def _choose_format(
        self, in_features: int, sizes: list[int], input_size: int, output_size: int
    ) -> WeightFormat:
        """Blocks small enough that a rank's shard, and each fused projection, starts at one."""
        if in_features % DECODE_WIDTH:
            raise_unsupported(
                f"FP8 weights with in_features={in_features}, "
                f"which is not a multiple of {DECODE_WIDTH} ({self.prefix})"
            )
        aligned_sizes = sizes if sum(sizes) != output_size else sizes[:-1]
        dtype, block_n, block_k = self.checkpoint_scheme.weight_format
        if block_k and in_features != input_size:
            block_k = math.gcd(block_k, in_features)
        return WeightFormat(dtype, math.gcd(block_n, *aligned_sizes), block_k)

    def process_weights_after_loading(self, layer: Any) -> None:
        scale = getattr(layer, self.scale_name).data
        check_scale_loaded(scale, self.prefix)
        if scale.dim() == 1:
            scale = scale.repeat_interleave(torch.tensor(layer.logical_widths))[:, None]
            replace_parameter(layer, self.scale_name, scale)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        scale = getattr(layer, self.scale_name)
        return quantized_linear.overload(x, layer.weight, scale, bias, self.block_n, self.block_k)
