"""A worker's two steps: its candidate plan before the model loads, and the final one after."""

from typing import TYPE_CHECKING

from vllm_weft.compat.vllm_worker import list_decoder_modules, patch_worker_init
from vllm_weft.layers import ir_providers
from vllm_weft.selection.feature import LoadedModel
from vllm_weft.selection.features import get_or_resolve_plan, resolve_plan
from vllm_weft.selection.features.expert_overlap import ExpertOverlap
from vllm_weft.selection.features.int8_collectives import bind_collectives
from vllm_weft.selection.plan import KernelPlan, set_plan

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def install_hook() -> None:
    patch_worker_init(_set_candidate_plan)


def _set_candidate_plan(config: "VllmConfig") -> None:
    set_plan(resolve_plan(config))
    ir_providers.bind_kernels(None)


def set_up_model(config: "VllmConfig") -> None:
    """Calibrate, report and bind the kernels."""
    from vllm_weft.compilation.pipeline import Pipeline
    from vllm_weft.plugin.load_report import write_load_report
    from vllm_weft.selection.calibration.calibrator import calibrate

    model = LoadedModel(config, list_decoder_modules())
    candidates = get_or_resolve_plan(config)
    if candidates.is_enabled(ExpertOverlap.name):
        from vllm_weft.layers.moe.expert_pipeline import attach_pipelines

        attach_pipelines(config)
    # The overlap is timed with the bytes that it will send.
    bind_collectives(config, candidates)
    plan = calibrate(model, candidates)
    set_plan(plan)
    Pipeline(config).split_compile_ranges()
    # A layer with no kernel becomes vLLM's own as it binds, and then gives no reason.
    write_load_report(model, plan)
    bind_kernels(model, plan)


def bind_kernels(model: LoadedModel, plan: KernelPlan) -> None:
    from vllm_weft.layers import rotary

    for _, owner in list(model.list_kernel_layers()):
        owner.bind_kernels(model.config, plan)
    bind_collectives(model.config, plan)
    ir_providers.bind_kernels(plan)
    rotary.bind_kernels(model.modules, plan)
