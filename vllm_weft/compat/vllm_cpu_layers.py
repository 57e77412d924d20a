"""Private names that the CPU platform's layers and models need of vLLM's."""

import functools
from typing import Any

from vllm.utils.torch_utils import _encode_layer_name as encode_layer_name

__all__ = ["disable_weight_packing", "encode_layer_name", "patch_model_inspection"]


def disable_weight_packing(linear: Any) -> None:
    """With bf16 instructions, vLLM would pack a convolution's weight by an op of its CPU build."""
    linear._cpu_skip_gemm_dispatch = True


@functools.cache
def patch_model_inspection() -> None:
    """Call `verify_model_arch` before vLLM inspects a model class, and not only before it loads it.

    Inspection imports the class first, and reports an import error as "failed to be inspected".
    """
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    inspect_model_cls = registry._ModelRegistry._try_inspect_model_cls

    @functools.wraps(inspect_model_cls)
    def verify_and_inspect(self: Any, model_arch: str) -> Any:
        current_platform.verify_model_arch(model_arch)
        return inspect_model_cls(self, model_arch)

    registry._ModelRegistry._try_inspect_model_cls = verify_and_inspect
