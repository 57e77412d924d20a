"""A feature: its name, its support check, its candidate token range and its probes."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from torch import nn

from vllm_weft.ops.registry import Op
from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.plan import DEFAULT_VARIANT, KernelPlan, ShapePlan
from vllm_weft.selection.ranges import Selection, is_forced

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Kind(enum.Enum):
    # A layer launches it, compiled or not.
    LAYER = enum.auto()
    # A graph pass of the same name inserts it.
    PASS = enum.auto()
    # vLLM's IR op of the same name dispatches to it. VLLM_WEFT_BACKEND is its setting.
    PROVIDER = enum.auto()


@runtime_checkable
class KernelLayer(Protocol):
    """A layer, or an attention implementation, that launches kernels of the plan."""

    def select_kernels(self, config: "VllmConfig", plan: KernelPlan) -> Mapping[str, Selection]:
        """For each of its features, the token counts for which it launches it, or why never."""

    def bind_kernels(self, config: "VllmConfig", plan: KernelPlan) -> None:
        """Dispatch as `select_kernels` says. Until this call the layer runs vLLM's kernels."""


@dataclass(frozen=True)
class LoadedModel:
    """A worker's share of the model, with its weights."""

    config: "VllmConfig"
    # The language model's and the drafter's modules, in their order of construction.
    modules: Sequence[nn.Module]

    @property
    def device_type(self) -> str:
        return str(self.config.device_config.device_type)

    def list_kernel_layers(self) -> Iterator[tuple[Any, KernelLayer]]:
        """Each layer of vLLM's, with each object that owns kernels of it."""
        for layer in self.config.compilation_config.static_forward_context.values():
            parts = (getattr(layer, name, None) for name in ("impl", "expert_pipeline"))
            for owner in (layer, *parts):
                if isinstance(owner, KernelLayer):
                    yield layer, owner


@dataclass(frozen=True)
class Probe:
    """How to check and time a feature on the layers of one shape."""

    # In words. It is the key under which a layer or a pass finds the result.
    shape: str
    # The candidate range, and the increasing token counts that stand for it.
    tokens: Tokens
    token_counts: Sequence[int]
    # Takes a token count and a variant.
    create_case: Callable[[int, str], Case]
    # Launch configurations or chunk counts. The first needs no timing.
    variants: Sequence[str] = (DEFAULT_VARIANT,)
    # Makes the kernel use a variant from then on, where its arguments cannot.
    apply_variant: Callable[[str], None] = lambda variant: None


class Feature:
    """Subclass this under `features/`, and add an instance to `FEATURES` there."""

    name: str
    kind: ClassVar[Kind]
    # The ops that it launches. A crash in one turns off each feature that shares its kernels.
    ops: Sequence[Op] = ()
    # The reason to report if no layer of the model has it.
    no_layer_reason = "the model has no layer that it supports"
    # False if it runs for all of its candidate range or for none.
    supports_ranges: ClassVar[bool] = True
    # False for a LAYER feature that runs between the layers, so that none of them declares it.
    is_per_layer: ClassVar[bool] = True
    # Whether its probes communicate, so that the ranks of `get_rank_group` run them together.
    is_collective: ClassVar[bool] = False
    # Its measured speedup must exceed this.
    min_speedup: ClassVar[float] = 1.0

    def is_forced(self) -> bool:
        """Whether a setting turns it on without timing."""
        return is_forced(self.name)

    def get_rank_group(self) -> Any:
        from vllm.distributed import get_tp_group

        return get_tp_group()

    def select(self, config: "VllmConfig", forced: bool) -> Selection:
        """The candidate range, or why it is disabled. `forced` lifts reasons of speed only."""
        return Tokens()

    def get_model_reason(self, model: LoadedModel) -> str | None:
        """Why the loaded model rules it out, or None."""
        return None

    def create_probes(self, model: LoadedModel, plan: KernelPlan) -> Iterable[Probe] | None:
        """One for each layer shape, or None if calibration has nothing to decide."""
        return None

    def combine_shapes(
        self, config: "VllmConfig", candidate: Tokens, shapes: Sequence[ShapePlan]
    ) -> Selection:
        """The feature's range, given the `shapes` on which it runs. There is at least one."""
        return candidate
