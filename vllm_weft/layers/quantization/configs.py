"""vLLM's quantization configs, with the CPU platform's methods for linear and MoE layers."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationScheme
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_weft.compat.transformers_quantization import should_convert_module
from vllm_weft.layers.quantization.experts import WeftCpuQuantizedMoEMethod
from vllm_weft.layers.quantization.linear import WeftCpuFp8LinearMethod
from vllm_weft.layers.quantization.scheme import Scheme, get_block_format
from vllm_weft.ops.checks import KERNEL_DTYPES
from vllm_weft.ops.weight_format import MXFP4
from vllm_weft.selection.cpu_support import QUANTIZATION_NEXT_STEP, raise_unsupported

# The keys of a `quantization_config` that are read, or that do not change the stored weights.
_COMMON_KEYS = {"quant_method", "modules_to_not_convert", "dequantize"}
_FP8_KEYS = _COMMON_KEYS | {
    *("activation_scheme", "ignored_layers", "weight_block_size", "kv_cache_scheme"),
    *("fmt", "scale_fmt", "store_dtype", "expert_dtype", "weight_per_tensor", "act_per_tensor"),
}
_COMPRESSED_TENSORS_KEYS = {
    *("quant_method", "config_groups", "ignore", "format", "kv_cache_scheme", "transform_config"),
    *("quantization_status", "global_compression_ratio", "version", "sparsity_config"),
    *("total_num_heads", "total_num_kv_heads"),
}
_FP8_FORMATS = None, "float-quantized", "naive-quantized", "mixed-precision"


def _check_keys(config: dict[str, Any], known_keys: Collection[str]) -> None:
    """A key that a later vLLM reads may describe other weights, as `moe_quant_algo` does."""
    for key, value in config.items():
        if value and key not in known_keys:
            raise_unsupported(f"{key}={value!r} in a quantization_config", QUANTIZATION_NEXT_STEP)


def _create_method(layer: Any, prefix: str, scheme: Scheme | None) -> Any:
    """A `scheme` of None is an unquantized layer."""
    if isinstance(layer, RoutedExperts):
        if scheme is None:
            return UnquantizedFusedMoEMethod(layer.moe_config)
        return WeftCpuQuantizedMoEMethod(scheme, layer.moe_config)
    return UnquantizedLinearMethod() if scheme is None else WeftCpuFp8LinearMethod(scheme, prefix)


class _AnyActivationDtype:
    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(KERNEL_DTYPES)


class WeftCpuFp8Config(_AnyActivationDtype, Fp8Config):
    # Patterns as transformers reads them: a module's name covers its children.
    modules_to_not_convert: Sequence[str] = ()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WeftCpuFp8Config":
        _check_keys(config, _FP8_KEYS)
        if config.get("fmt") not in (None, "e4m3"):
            raise_unsupported(f"fp8 checkpoints with fmt={config['fmt']}", QUANTIZATION_NEXT_STEP)
        quant_config: WeftCpuFp8Config = super().from_config(config)
        quant_config.modules_to_not_convert = config.get("modules_to_not_convert") or ()
        return quant_config

    def apply_vllm_mapper(self, mapper: Any) -> None:
        super().apply_vllm_mapper(mapper)
        # The mapper's rules end in a period, as a module's prefix in a weight's name does.
        prefixes = mapper.apply_list([f"{name}." for name in self.modules_to_not_convert])
        self.modules_to_not_convert = [prefix.removesuffix(".") for prefix in prefixes]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.store_dtype not in (None, "fp8"):
            raise_unsupported(
                f"fp8 checkpoints with {self.store_dtype} experts", QUANTIZATION_NEXT_STEP
            )
        self.checkpoint_scheme = (
            Scheme(get_block_format(self.weight_block_size), scale_name="weight_scale_inv")
            if self.weight_block_size
            else Scheme(is_per_tensor=True, has_input_scale=self.activation_scheme == "static")
        )

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts):
            return super().get_quant_method(layer, prefix)
        is_skipped = is_layer_skipped(
            prefix=prefix,
            ignored_layers=self.ignored_layers,
            fused_mapping=self.packed_modules_mapping,
            match_mode=self.ignored_layers_match_mode,
        )
        is_skipped = is_skipped or self._is_not_converted(prefix)
        return _create_method(layer, prefix, None if is_skipped else self.checkpoint_scheme)

    def _is_not_converted(self, prefix: str) -> bool:
        parent, _, name = prefix.rpartition(".")
        names = [
            f"{parent}.{source_name}"
            for source_name in self.packed_modules_mapping.get(name, [name])
        ]
        try:
            return not any(should_convert_module(n, self.modules_to_not_convert) for n in names)
        except re.error as error:
            raise ValueError(
                f"modules_to_not_convert has the invalid pattern {error.pattern!r}: {error}"
            ) from None


class WeftCpuCompressedTensorsConfig(CompressedTensorsConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        _check_keys(config, _COMPRESSED_TENSORS_KEYS)
        groups = (config.get("config_groups") or {}).values()
        for group in groups:
            _check_keys(group, QuantizationScheme.model_fields)
        quant_config = super().from_config(config)
        for name in (section.get("format") for section in (config, *groups)):
            if name not in _FP8_FORMATS:
                raise_unsupported(f"compressed-tensors with format={name}", QUANTIZATION_NEXT_STEP)
        return quant_config

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in ("kv_cache_scheme", "transform_config"):
            if getattr(self, name):
                raise_unsupported(f"compressed-tensors with a {name}", QUANTIZATION_NEXT_STEP)
        for arguments in self.target_scheme_map.values():
            _parse_scheme(arguments)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return _create_method(layer, prefix, self._find_experts_scheme(layer, prefix))
        if isinstance(layer, LinearBase):
            return _create_method(layer, prefix, _parse_scheme(self.get_scheme_dict(layer, prefix)))
        if isinstance(layer, VocabParallelEmbedding) and self.get_scheme_dict(layer, prefix):
            raise_unsupported(f"a quantized embedding or LM head ({prefix})")
        return super().get_quant_method(layer, prefix)

    def _find_experts_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """The checkpoint's targets name each expert's projections, as `Linear` modules."""
        linear = torch.nn.Linear(1, 1, device="meta")
        projections = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        names = [
            f"{prefix}.{index}.{projection}"
            for index in range(layer.moe_config.num_logical_experts)
            for projection in filter(None, projections)
        ]
        schemes = {_parse_scheme(self.get_scheme_dict(linear, name)): name for name in names}
        if len(schemes) > 1:
            raise_unsupported(
                f"experts that differ in quantization ({', '.join(schemes.values())})",
                "Serve a checkpoint that quantizes all of a layer's experts or none.",
            )
        return next(iter(schemes))


def _parse_scheme(arguments: dict[str, Any] | None) -> Scheme | None:
    """Translate one of compressed-tensors' config groups, or reject it."""
    if arguments is None:
        return None
    weights, inputs = arguments["weights"], arguments["input_activations"]
    if (
        (weights.type, weights.num_bits) != ("float", 8)
        or weights.strategy not in ("tensor", "channel", "block")
        or not weights.symmetric
        or weights.dynamic
    ):
        raise_unsupported(
            f"compressed-tensors weights with type={weights.type}, num_bits={weights.num_bits}, "
            f"strategy={weights.strategy}, symmetric={weights.symmetric}",
            QUANTIZATION_NEXT_STEP,
        )
    has_input_scale = inputs is not None and not inputs.dynamic
    if arguments["output_activations"] or (
        has_input_scale and (inputs.strategy != "tensor" or not inputs.symmetric)
    ):
        raise_unsupported(
            "compressed-tensors with output_activations, or with static input_activations "
            "other than symmetric and per-tensor",
            QUANTIZATION_NEXT_STEP,
        )
    scheme = Scheme(is_per_tensor=weights.strategy == "tensor", has_input_scale=has_input_scale)
    if weights.strategy == "block":
        return scheme._replace(weight_format=get_block_format(weights.block_structure))
    return scheme


class WeftCpuMxfp4Config(_AnyActivationDtype, GptOssMxfp4Config):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        _check_keys(config, _COMMON_KEYS)
        return super().from_config(config)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return _create_method(layer, prefix, Scheme(MXFP4))
        return super().get_quant_method(layer, prefix)


def register_configs() -> None:
    register_quantization_config("fp8")(WeftCpuFp8Config)
    register_quantization_config("compressed-tensors")(WeftCpuCompressedTensorsConfig)
    register_quantization_config("gpt_oss_mxfp4")(WeftCpuMxfp4Config)
