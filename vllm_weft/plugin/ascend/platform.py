"""vllm-ascend's platform, with the hooks of `WeftPlatform`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_ascend.platform import NPUPlatform

from vllm_weft.compat import vllm_ascend
from vllm_weft.plugin.ascend import passes
from vllm_weft.plugin.common import WeftPlatform
from vllm_weft.selection.compiler import CustomCompilerPlatform
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_COMPILER = "vllm_ascend.compilation.compiler_interface.AscendCompiler"


class WeftNPUPlatform(WeftPlatform, NPUPlatform, CustomCompilerPlatform):
    @classmethod
    def register_layers(cls) -> None:
        """The layers are vllm-ascend's, and it allows no second plugin to replace one."""

    @classmethod
    def get_unsupported_compiler_reason(cls, config: "VllmConfig") -> str | None:
        if (backend := config.compilation_config.backend) != _COMPILER:
            return f"on Ascend passes run only in vllm-ascend's compiler, and this is {backend!r}"
        npugraph_ex = passes.get_option(
            config, "ascend_compilation_config", "enable_npugraph_ex", True
        )
        return vllm_ascend.get_missing_hook_reason(npugraph_ex=npugraph_ex)

    @classmethod
    def adapt_selection(
        cls, name: str, config: "VllmConfig", select: Callable[[], Selection]
    ) -> Selection:
        return passes.adapt_selection(name, config, select)

    @classmethod
    def adapt_pass(cls, pass_class: type) -> type:
        return passes.adapt_pass(pass_class)

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        from vllm_weft.compilation.backend_hooks import install_hooks
        from vllm_weft.plugin.ascend import stages

        install_hooks()
        if not vllm_ascend.get_missing_hook_reason(npugraph_ex=True):
            vllm_ascend.patch_npugraph_ex_hooks(
                stages.run_before_fusions, stages.run_after_npugraph_ex_fusions
            )
        if vllm_ascend.get_missing_hook_reason(npugraph_ex=False):
            return str(NPUPlatform.get_pass_manager_cls())
        return "vllm_weft.plugin.ascend.pass_manager.WeftGraphFusionPassManager"


def extend_platform(platform: Any) -> None:
    vllm_ascend.patch_platform_class(platform, WeftNPUPlatform)
