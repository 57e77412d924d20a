"""Report records for the kernels that a loaded model's layers selected."""

from collections import Counter
from collections.abc import Iterator

from vllm_weft.report.records import (
    Outcome,
    ReportRecord,
    Tokens,
    create_record,
    create_skipped_record,
)
from vllm_weft.selection.feature import Kind, LoadedModel
from vllm_weft.selection.features import list_features
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import restrict_range


def create_layer_records(model: LoadedModel, plan: KernelPlan) -> Iterator[ReportRecord]:
    """One record for each feature and distinct range. Skipped layers count in the first."""
    full_range = Tokens(1, model.config.scheduler_config.max_num_batched_tokens)
    source = f"max_num_batched_tokens={full_range.end}"
    layers = [owner.select_kernels(model.config, plan) for _, owner in model.list_kernel_layers()]
    for feature in list_features(Kind.LAYER):
        name = feature.name
        if isinstance(reason := plan.selections[name], str):
            yield create_skipped_record(name, full_range, reason)
            continue
        owners = layers if feature.is_per_layer else [plan.selections]
        selections = [restrict_range(x[name], full_range, source) for x in owners if name in x]
        layer_counts = Counter(
            selection for selection in selections if isinstance(selection, Tokens)
        )
        skipped = Counter(selection for selection in selections if isinstance(selection, str))
        for tokens in sorted(layer_counts) or [full_range]:
            outcome = Outcome(layer_counts[tokens], skipped)
            yield create_record(name, tokens, outcome, feature.no_layer_reason)
            skipped = Counter()
