"""Registers a replacement for one of vLLM's layers."""

from typing import Any

from vllm.model_executor.custom_op import op_registry_oot


def replace_layer(original: Any, replacement: Any) -> None:
    """Have vLLM build `replacement` instead of `original`, unless another plugin was first."""
    if original.__name__ not in op_registry_oot:
        name = getattr(original, "name", None)
        original.register_oot(replacement)
        if name:  # vLLM's `custom_ops` setting identifies the layer by this name.
            replacement.name = name
