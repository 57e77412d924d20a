"""Lists the plugin's ops that a loaded model calls on a CPU, for the log and the metrics."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from vllm_weft.ops import OPS
from vllm_weft.ops.registry import Op
from vllm_weft.selection.plan import KernelPlan


def _list_layer_ops(layer: nn.Module, plan: KernelPlan) -> Iterator[Op]:
    """A layer, its attention implementation and its quantization method have `weft_ops`."""
    for owner in (layer, getattr(layer, "impl", None), getattr(layer, "quant_method", None)):
        yield from getattr(owner, "weft_ops", ())
    if getattr(layer, "cpu_linear", None) is not None:
        yield OPS["linear"]
    if isinstance(layer, RMSNorm | GemmaRMSNorm) and plan.is_enabled("rms_norm"):
        yield OPS["rms_norm"]
    # Other classes compute in PyTorch, and the attention prologue replaces the op.
    if (
        getattr(type(layer), "forward_native", None) is RotaryEmbedding.forward_native
        and plan.is_enabled("rotary_embedding")
        and not plan.is_enabled("attention_prologue")
    ):
        yield OPS["rotary_embedding"]


def list_model_ops(model: nn.Module, config: Any, plan: KernelPlan) -> list[Op]:
    ops = {op for layer in model.modules() for op in _list_layer_ops(layer, plan)}
    if config.model_config.runner_type == "generate":
        ops.add(OPS["gumbel_argmax"])
    return sorted(ops, key=lambda op: op.name)
