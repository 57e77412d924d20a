"""vLLM's linear layers on `weft.quantized_linear`."""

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

from vllm_weft.layers.quantization.scheme import Scheme, check_scale_loaded
from vllm_weft.ops.quantized_linear import quantized_linear
from vllm_weft.ops.weight_format import DECODE_WIDTH
from vllm_weft.selection.cpu_support import raise_unsupported


@register_weight_loader_v2_supported_method
class WeftCpuFp8LinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme, prefix: str) -> None:
        self.prefix, self.checkpoint_scheme = prefix, scheme
        self.scale_name = scheme.scale_name
        _, self.block_n, self.block_k = scheme.weight_format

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
        self._check_sizes(in_features, sizes, input_size, output_size)
        # vLLM's loaders and layers read these.
        layer.logical_widths, layer.input_size_per_partition = sizes, in_features
        layer.weight_block_size = [self.block_n, self.block_k] if self.block_k else None

        loader = extra_weight_attrs.get("weight_loader")
        scale_class = BlockQuantScaleParameter if self.block_k else ChannelQuantScaleParameter
        if self.checkpoint_scheme.is_per_tensor:
            scale_class = PerTensorScaleParameter
        layer.weight = fp8_utils.create_fp8_weight_parameter(sum(sizes), in_features, loader)
        scale = fp8_utils.create_fp8_scale_parameter(
            scale_class, sizes, in_features, layer.weight_block_size, loader
        )
        layer.register_parameter(self.scale_name, scale)
        if self.checkpoint_scheme.has_input_scale:
            layer.input_scale = fp8_utils.create_fp8_input_scale(sizes, loader)

    def _check_sizes(
        self, in_features: int, sizes: list[int], input_size: int, output_size: int
    ) -> None:
        """A rank's shard, and each projection of a fused layer, must start at a block."""
        if in_features % DECODE_WIDTH:
            raise_unsupported(
                f"FP8 weights with in_features={in_features}, "
                f"which is not a multiple of {DECODE_WIDTH} ({self.prefix})"
            )
        aligned_sizes = sizes if sum(sizes) != output_size else sizes[:-1]
        if any(size % self.block_n for size in aligned_sizes) or (
            self.block_k and in_features != input_size and in_features % self.block_k
        ):
            raise_unsupported(
                f"shards of {sizes} x {in_features} that split the FP8 blocks of "
                f"{self.block_n} x {self.block_k} ({self.prefix})",
                "Lower --tensor-parallel-size, or use a checkpoint with per-channel scales.",
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        scale = getattr(layer, self.scale_name).data
        check_scale_loaded(scale, self.prefix)
        if scale.dim() == 1:
            scale = scale.repeat_interleave(torch.tensor(layer.logical_widths))[:, None]
            replace_parameter(layer, self.scale_name, scale)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        scale = getattr(layer, self.scale_name)
        return quantized_linear.overload(x, layer.weight, scale, bias, self.block_n, self.block_k)
