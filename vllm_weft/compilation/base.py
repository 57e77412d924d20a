"""The interface of a pass: its stage, its token range and its outcome."""

import enum
import functools
from typing import TYPE_CHECKING, ClassVar

from torch import fx

from vllm_weft.report.records import Outcome, Tokens
from vllm_weft.selection.features import get_or_resolve_plan
from vllm_weft.selection.plan import KernelPlan

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["Outcome", "Pass", "Stage", "Tokens"]


class Stage(enum.IntEnum):
    # Once, on Dynamo's full graph, before vLLM splits it. Fake values are in `example_value`.
    WHOLE_GRAPH = enum.auto()
    # From here on: on each ATen subgraph, for each compile range. Fake values are in `val`.
    BEFORE_VLLM = enum.auto()
    AFTER_VLLM = enum.auto()
    # After vLLM has lowered its IR ops to their providers.
    LOWERED = enum.auto()


class Pass:
    """Subclass this under `passes/` or in an extension. Each process builds one for each config."""

    name: ClassVar[str]
    stage: ClassVar[Stage]
    # Lower runs first within a stage. Sequence parallelism is 0 in BEFORE_VLLM.
    order: ClassVar[int] = 0
    # The report's reason when the pass ran and found no candidate.
    no_match: ClassVar[str] = "the graph has nothing that it rewrites"
    # A fusion is reverted if it raises the estimated peak memory.
    is_fusion: ClassVar[bool] = False
    # Whether its purpose is speed, so that `vllm-weft tune` times it.
    is_timed: ClassVar[bool] = True

    def __init__(self, config: "VllmConfig", forced: bool = False) -> None:
        self.config = config
        # Whether VLLM_WEFT_PASSES names it: it then runs wherever it is correct, profitable or not.
        self.forced = forced

    @functools.cached_property
    def kernel_plan(self) -> KernelPlan:
        return get_or_resolve_plan(self.config)

    def tokens(self) -> Tokens | str:
        """The token counts for which an extension's pass runs, or the reason that it is disabled.

        The plugin's own passes have a `Feature` instead. Called before `configure`, and again in
        each worker; the result must be the same.
        """
        return Tokens()

    def get_launch_range(self) -> Tokens | str:
        """For the report: when the inserted ops launch their fused kernel, or why they never do."""
        return Tokens()

    def key(self) -> str:
        """Joins Inductor's cache key. Add whatever `rewrite` reads from the config."""
        return self.name

    def configure(self) -> None:
        """Adjust the config, if the pass is enabled. This must be idempotent."""

    def plan(self, full_graph: fx.GraphModule, /) -> None:
        """Annotate Dynamo's graph, after the WHOLE_GRAPH stage, for a pass that runs later."""

    def adapt(self, subgraph: fx.GraphModule, /) -> fx.GraphModule:
        """The module to compile in a range where the pass runs. Other ranges share `subgraph`."""
        return subgraph

    def observe(self, graph: fx.Graph, tokens: Tokens) -> None:
        """Inspect an ATen subgraph before any pass of this pipeline has changed it."""

    def rewrite(self, graph: fx.Graph, tokens: Tokens) -> Outcome:
        """Change the graph in place. Every new node needs its fake value."""
        raise NotImplementedError

    def most_tokens(self, tokens: Tokens) -> int:
        """The end of a range, capped at `max_num_batched_tokens`."""
        limit: int = self.config.scheduler_config.max_num_batched_tokens
        return min(tokens.end or limit, limit)

    def split_at(self, op: str, like: str) -> None:
        """For `configure`: add `op` to vLLM's `splitting_ops` if the op `like` is among them."""
        compilation = self.config.compilation_config
        # vLLM fills in its default list after the platform's hook, and only if there is none.
        if compilation.splitting_ops is None:
            compilation.set_splitting_ops_for_v1(self.config.parallel_config.all2all_backend)
        if like in compilation.splitting_ops and op not in compilation.splitting_ops:
            compilation.splitting_ops = [*compilation.splitting_ops, op]
