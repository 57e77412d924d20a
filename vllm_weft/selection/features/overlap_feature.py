"""What the features that run in token chunks share: their setting, and their variants."""

from collections.abc import Iterator, Sequence

from vllm_weft import settings
from vllm_weft.selection.feature import Feature, LoadedModel, Probe
from vllm_weft.selection.plan import DEFAULT_VARIANT, KernelPlan


class OverlapFeature(Feature):
    is_collective = True
    # A probe leaves out attention, which dilutes a gain, and the chunks' smaller elementwise ops.
    min_speedup = 1.1

    def is_forced(self) -> bool:
        return super().is_forced() or settings.OVERLAP_MIN_TOKENS.get() is not None

    def create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe] | None:
        return None if self.is_forced() else self._create_probes(model, plan)

    def _create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterator[Probe]:
        raise NotImplementedError


def format_variants(chunk_counts: Sequence[int]) -> list[str]:
    return [f"{count} chunks" for count in chunk_counts]


def parse_variant(variant: str, chunk_counts: Sequence[int]) -> int:
    """The chunk count. The default is the first of `chunk_counts`."""
    return chunk_counts[0] if variant == DEFAULT_VARIANT else int(variant.split()[0])
