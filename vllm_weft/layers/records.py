"""Report records for the kernels that a loaded model's layers selected."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_weft.layers.interfaces import SelectsKernels
from vllm_weft.report.records import (
    Outcome,
    ReportRecord,
    Tokens,
    create_record,
    create_skipped_record,
)
from vllm_weft.selection.compiler import get_uncompiled_class_reason
from vllm_weft.selection.plan import LAYER_KERNELS, select_kernels
from vllm_weft.selection.ranges import Selection, restrict_range

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def create_layer_records(config: "VllmConfig") -> Iterator[ReportRecord]:
    """One record for each feature and distinct range. Skipped layers count in the first."""
    plan = select_kernels(config)
    if isinstance(plan.cpu_graph, Tokens) and (reason := get_uncompiled_class_reason()):
        plan = replace(plan, cpu_graph=reason)
    full_range = Tokens(1, config.scheduler_config.max_num_batched_tokens)
    source = f"max_num_batched_tokens={full_range.end}"
    for name, no_layer_reason in LAYER_KERNELS.items():
        if isinstance(reason := getattr(plan, name), str):
            yield create_skipped_record(name, full_range, reason)
            continue
        selections = [restrict_range(s, full_range, source) for s in _get_selections(config, name)]
        layer_counts = Counter(each for each in selections if isinstance(each, Tokens))
        skipped = Counter(each for each in selections if isinstance(each, str))
        for tokens in sorted(layer_counts) or [full_range]:
            outcome = Outcome(layer_counts[tokens], skipped)
            yield create_record(name, tokens, outcome, no_layer_reason)
            skipped = Counter()


def _get_selections(config: "VllmConfig", name: str) -> Iterator[Selection]:
    for layer in config.compilation_config.static_forward_context.values():
        # An attention layer's kernels belong to its `impl`.
        for owner in (layer, getattr(layer, "impl", None)):
            if isinstance(owner, SelectsKernels) and name in owner.kernel_selections:
                yield owner.kernel_selections[name]
