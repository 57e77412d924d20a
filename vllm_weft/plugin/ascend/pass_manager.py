"""vllm-ascend's pass manager, which runs where npugraph_ex is off, with the stages around it."""

from torch import fx
from vllm_ascend.compilation.graph_fusion_pass_manager import GraphFusionPassManager

from vllm_weft.plugin.ascend import stages


class WeftGraphFusionPassManager(GraphFusionPassManager):
    def __call__(self, module: fx.GraphModule) -> fx.GraphModule:
        stages.run_before_fusions(module)
        module = super().__call__(module)
        stages.run_after_fusions(module)
        return module
