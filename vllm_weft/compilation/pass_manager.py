"""vLLM's post-grad pass manager, with the pipeline's stages around its own passes."""

from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.utility.noop_elimination import NoOpEliminationPass
from vllm.config import VllmConfig

from vllm_weft.compat.vllm_ops import has_native_kernels
from vllm_weft.compilation.base import Stage
from vllm_weft.compilation.fingerprint import compute_fingerprint
from vllm_weft.compilation.session import current_subgraph


class StageRunner(InductorPass):
    """Runs one stage, after a pass of vLLM's if there is one."""

    def __init__(self, stage: Stage, after: InductorPass | None = None) -> None:
        self.stage, self.after = stage, after

    def __call__(self, graph: fx.Graph) -> None:
        if self.after:
            self.after(graph)
        if subgraph := current_subgraph.get():
            subgraph.run_stage(self.stage, graph)

    def uuid(self) -> str:
        # Whether a pass runs depends on parts of the config that Inductor's key leaves out.
        subgraph = current_subgraph.get()
        active = subgraph.pipeline.get_active_passes(subgraph.tokens) if subgraph else []
        keys, after = [pass_.key() for pass_ in active], self.after and self.after.uuid()
        return f"{self.stage.name} {keys} {compute_fingerprint()} {after}"


class WeftPassManager(PostGradPassManager):
    fix_functionalization: InductorPass

    def configure(self, config: VllmConfig) -> None:
        super().configure(config)
        leading_noops = sum(isinstance(pass_, NoOpEliminationPass) for pass_ in self.passes[:1])
        self.passes.insert(leading_noops, StageRunner(Stage.BEFORE_VLLM))
        # vLLM's pattern matching leaves nodes dead and out of order until its clean-up.
        self.passes.append(StageRunner(Stage.AFTER_VLLM, self.post_cleanup))
        # vLLM's last pass names its own kernels, and raises on a platform that has none.
        last = self.fix_functionalization if has_native_kernels() else None
        self.fix_functionalization = StageRunner(Stage.LOWERED, last)
