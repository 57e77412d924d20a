"""The kernel plan: the one decision that layers, passes and the report all read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_weft.report.records import Tokens
from vllm_weft.selection.ranges import Selection, restrict_range

DEFAULT_VARIANT = "default"


@dataclass(frozen=True)
class ShapePlan:
    """What calibration decided for one feature on one layer shape."""

    selection: Selection
    # The name of a launch configuration, or of a chunk count.
    variant: str = DEFAULT_VARIANT
    # vLLM's time divided by the feature's, for each token count that was timed.
    speedups: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class KernelPlan:
    """Each feature's token range or disabled reason, under its name in settings and the report."""

    selections: Mapping[str, Selection]
    # For each feature that is decided by layer shape, the shapes that this model has.
    shapes: Mapping[str, Mapping[str, ShapePlan]] = field(default_factory=dict)

    def is_enabled(self, name: str) -> bool:
        return isinstance(self.selections[name], Tokens)

    def get_range(self, name: str) -> Tokens:
        """The range of a feature that is enabled."""
        if isinstance(selection := self.selections[name], str):
            raise KeyError(f"{name} is disabled: {selection}")
        return selection

    def get_shape_plan(self, name: str, shape: str) -> ShapePlan:
        selection, shapes = self.selections[name], self.shapes.get(name)
        if shapes is None:
            return ShapePlan(selection)
        reason = selection if isinstance(selection, str) else f"{shape} was not calibrated"
        return shapes.get(shape, ShapePlan(reason))

    def get_enabled_shapes(self, name: str) -> dict[str, Tokens] | None:
        """The range of each shape on which the feature runs; None if shapes make no difference."""
        if name not in self.shapes:
            return None
        selections = {shape: plan.selection for shape, plan in self.shapes[name].items()}
        return {
            shape: selection
            for shape, selection in selections.items()
            if isinstance(selection, Tokens)
        }

    def select_for_layer(self, name: str, shape: str, supported: Selection) -> Selection:
        """The part of a layer's `supported` range in which the feature runs."""
        if isinstance(supported, str):
            return supported
        return restrict_range(self.get_shape_plan(name, shape).selection, supported, shape)

    def describe_decisions(self) -> str:
        """For the compile cache's key: what runs, without reasons and measurements."""
        ranges = {name: self.selections[name] for name in self.selections if self.is_enabled(name)}
        shapes = sorted(
            (name, shape, plan.selection, plan.variant)
            for name, plans in self.shapes.items()
            for shape, plan in plans.items()
            if isinstance(plan.selection, Tokens)
        )
        return f"{ranges} {shapes}"


_worker_plan: KernelPlan | None = None


def set_plan(plan: KernelPlan | None) -> None:
    global _worker_plan
    _worker_plan = plan


def get_plan() -> KernelPlan | None:
    """This worker's plan: its candidates while the model loads, and then the calibrated one.

    None outside a worker.
    """
    return _worker_plan
