"""What each of the plugin's platforms adds to the vLLM platform that it extends."""

from typing import TYPE_CHECKING

from vllm.platforms.interface import Platform

from vllm_weft import settings
from vllm_weft.log import log_errors

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.kernel import IrOpPriorityConfig


class WeftPlatform(Platform):
    """Comes first among the bases: `class WeftCudaPlatform(WeftPlatform, CudaPlatform)`."""

    @classmethod
    def register_layers(cls) -> None:
        """Register the layer replacements and their ops in this process. Idempotent."""
        from vllm_weft.layers import layer_ops

        layer_ops.register_ops()

    @classmethod
    def configure_platform(cls, vllm_config: "VllmConfig") -> None:
        """The device's own part of `check_and_update_config`."""
        super().check_and_update_config(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_weft.compilation.pipeline import Pipeline
        from vllm_weft.ops.registry import get_backend_choices
        from vllm_weft.selection.calibration.plan_file import load_pinned_plan
        from vllm_weft.selection.features import resolve_plan

        settings.validate()
        get_backend_choices()
        load_pinned_plan()
        cls.configure_platform(vllm_config)
        Pipeline(vllm_config, plan=resolve_plan(vllm_config)).configure()
        with log_errors("set up its metrics"):
            from vllm_weft.plugin import engine_status, metrics

            metrics.enable_metrics()
            # An engine core that is forked from this process does not load plugins again.
            engine_status.register_utilities()

    @classmethod
    def import_ir_kernels(cls) -> None:
        from vllm_weft.layers import ir_providers

        super().import_ir_kernels()
        ir_providers.register_providers()

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: "VllmConfig") -> "IrOpPriorityConfig":
        from vllm_weft.layers import ir_providers

        priority = super().get_default_ir_op_priority(vllm_config)
        return ir_providers.prioritize_provider(priority, vllm_config)

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        # vLLM calls this as it builds each compiler backend, before the first graph.
        from vllm_weft.compilation.backend_hooks import install_hooks

        install_hooks()
        return "vllm_weft.compilation.pass_manager.WeftPassManager"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        # The one hook that vLLM calls in each worker once the model is loaded.
        from vllm_weft.plugin.worker_setup import set_up_model

        super().update_block_size_for_backend(vllm_config)
        set_up_model(vllm_config)
