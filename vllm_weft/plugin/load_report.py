"""The part of the report that is written when a model has loaded."""

import importlib.metadata
from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_weft.compat.vllm_worker import get_worker
from vllm_weft.compilation.pipeline import Pipeline
from vllm_weft.layers.records import create_layer_records
from vllm_weft.log import log_errors
from vllm_weft.report import writer
from vllm_weft.report.records import ReportRecord, Tokens, create_skipped_record
from vllm_weft.report.summary import BACKBONE
from vllm_weft.selection.compiler import get_uncompiled_class_reason, get_uncompiled_reason
from vllm_weft.selection.feature import Kind, LoadedModel
from vllm_weft.selection.features import list_features
from vllm_weft.selection.plan import KernelPlan


def write_load_report(model: LoadedModel, plan: KernelPlan) -> None:
    """Report the layers' kernels and, if the model will not be compiled, each graph pass."""
    config = model.config
    writer.status = writer.WorkerStatus(platform=current_platform.device_type)
    writer.status.speedups = {
        name: {
            shape: {str(count): ratio for count, ratio in shape_plan.speedups.items()}
            for shape, shape_plan in shapes.items()
            if shape_plan.speedups
        }
        for name, shapes in plan.shapes.items()
    }
    with log_errors("describe its kernels"):
        writer.status.version = importlib.metadata.version("vllm-weft")
        writer.status.kernels = _describe_kernels(config, plan)
    tokens = Tokens(1, config.scheduler_config.max_num_batched_tokens)
    records = [*create_layer_records(model, plan), *_create_provider_records(plan, tokens)]
    if reason := get_uncompiled_reason(config) or get_uncompiled_class_reason():
        records += [
            create_skipped_record(name, tokens, selection if isinstance(selection, str) else reason)
            for name, selection in Pipeline(config, plan=plan).selections.items()
        ]
    writer.write_records(config, records, model=BACKBONE, cached=False, is_final=bool(reason))


def _create_provider_records(plan: KernelPlan, tokens: Tokens) -> Iterator[ReportRecord]:
    """Why a provider is off. One that runs is in `WorkerStatus.kernels`."""
    for feature in list_features(Kind.PROVIDER):
        if isinstance(reason := plan.selections[feature.name], str):
            yield create_skipped_record(feature.name, tokens, reason)


def _describe_kernels(config: VllmConfig, plan: KernelPlan) -> str:
    """The ops that run outside the passes and layer kernels, grouped by backend."""
    if list_ops := getattr(get_worker(), "list_ops", None):
        ops = {op.name: op for op in list_ops(plan)}
    else:
        providers = (
            feature for feature in list_features(Kind.PROVIDER) if plan.is_enabled(feature.name)
        )
        ops = {
            feature.name + _describe_ranges(config, plan, feature.name): feature.ops[0]
            for feature in providers
        }
    names_by_backend: dict[str, list[str]] = {}
    for name, op in ops.items():
        backend = _describe_backend(op.get_backend(current_platform.device_type))
        names_by_backend.setdefault(backend, []).append(name)
    groups = [f"{', '.join(names)} in {backend}" for backend, names in names_by_backend.items()]
    return "; ".join(groups) or "none outside the passes and layers"


def _describe_ranges(config: VllmConfig, plan: KernelPlan, name: str) -> str:
    ranges = list((plan.get_enabled_shapes(name) or {}).values())
    if not ranges or get_uncompiled_reason(config):
        return f" ({' or '.join(map(str, dict.fromkeys(ranges)))} tokens)" if ranges else ""
    # A graph has one provider for all of its compile range.
    compile_ranges = (
        Tokens(r.start, r.end) for r in config.compilation_config.get_compile_ranges()
    )
    covered = [
        str(compile_range)
        for compile_range in compile_ranges
        if any(r.covers(compile_range) for r in ranges)
    ]
    return f" ({' and '.join(covered) or 'no'} tokens, where no pass fuses it)"


def _describe_backend(name: str) -> str:
    if name == "cpu":
        from vllm_weft.ops.backends import cpu

        return f"C++ ({cpu.get_instruction_set()})"
    return {"reference": "PyTorch (the slow references)", "triton": "Triton"}.get(name, name)
