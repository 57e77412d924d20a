"""The part of the report that is written when a model has loaded."""

import importlib.metadata

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_weft.compilation.pipeline import Pipeline
from vllm_weft.layers.ir_providers import PROVIDED_OPS, PROVIDER
from vllm_weft.layers.records import create_layer_records
from vllm_weft.log import log_errors
from vllm_weft.ops.registry import Op
from vllm_weft.report import writer
from vllm_weft.report.records import Tokens, create_skipped_record
from vllm_weft.report.summary import BACKBONE
from vllm_weft.selection.compiler import get_uncompiled_class_reason, get_uncompiled_reason

# The ops that the loaded model calls outside the passes, where the worker lists them.
model_ops: list[Op] | None = None


def write_load_report(config: VllmConfig) -> None:
    """Report the layers' kernels and, if the model will not be compiled, each graph pass."""
    writer.status = writer.WorkerStatus(platform=current_platform.device_type)
    with log_errors("describe its kernels"):
        writer.status.version = importlib.metadata.version("vllm-weft")
        writer.status.kernels = _describe_kernels(config)
    records = list(create_layer_records(config))
    if reason := get_uncompiled_reason(config) or get_uncompiled_class_reason():
        tokens = Tokens(1, config.scheduler_config.max_num_batched_tokens)
        records += [
            create_skipped_record(name, tokens, selection if isinstance(selection, str) else reason)
            for name, selection in Pipeline(config).selections.items()
        ]
    writer.write_records(config, records, model=BACKBONE, cached=False, is_final=bool(reason))


def _describe_kernels(config: VllmConfig) -> str:
    """The ops that run outside the kernel plan, grouped by backend."""
    device = current_platform.device_type
    priority = config.kernel_config.ir_op_priority
    ops = {name: op for name, op in PROVIDED_OPS.items() if PROVIDER in getattr(priority, name)}
    if model_ops is not None:
        ops = {op.name: op for op in model_ops}
    names_by_backend: dict[str, list[str]] = {}
    for name, op in ops.items():
        names_by_backend.setdefault(_describe_backend(op.backend(device)), []).append(name)
    groups = [f"{', '.join(names)} in {backend}" for backend, names in names_by_backend.items()]
    # `ir_providers` chooses between the plugin's kernel and vLLM's for each token count.
    suffix = ", at the token counts where they are faster" if device == "cuda" else ""
    return "; ".join(groups) + suffix if groups else "none outside the passes and layers"


def _describe_backend(name: str) -> str:
    if name == "cpu":
        from vllm_weft.ops.backends import cpu

        return f"C++ ({cpu.get_instruction_set()})"
    return {"reference": "PyTorch (the slow references)", "triton": "Triton"}.get(name, name)
