"""The passes that lower or estimate memory use. They have no kernel to calibrate."""

from typing import TYPE_CHECKING

from vllm_weft.report.records import Tokens
from vllm_weft.selection.compiler import get_uncompiled_reason
from vllm_weft.selection.feature import Feature, Kind
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class InPlace(Feature):
    name, kind = "in_place", Kind.PASS


class PeakMemory(Feature):
    name, kind = "peak_memory", Kind.PASS


class MemoryOrder(Feature):
    name, kind = "memory_order", Kind.PASS

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        inductor = config.compilation_config.inductor_compile_config
        if inductor.get("reorder_for_peak_memory", True) and not forced:
            return get_uncompiled_reason(config) or (
                "Inductor orders its kernels for peak memory itself"
            )
        return Tokens()
