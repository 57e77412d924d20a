"""Runs the stages before and after vllm-ascend's fusions, in either of its compile modes."""

from typing import Any

import torch
from torch import fx

from vllm_weft.compilation.base import Stage
from vllm_weft.compilation.graphs import get_fake_value, get_mutated_arguments, get_storage_ids
from vllm_weft.compilation.session import current_subgraph


def _run_stages(module: fx.GraphModule, *stages: Stage) -> None:
    if subgraph := current_subgraph.get():
        for stage in stages:
            subgraph.run_stage(stage, module.graph)
        module.recompile()


def run_before_fusions(module: fx.GraphModule, *_: Any) -> None:
    _run_stages(module, Stage.BEFORE_VLLM)


def run_after_fusions(module: fx.GraphModule) -> None:
    _run_stages(module, Stage.AFTER_VLLM, Stage.LOWERED)


def run_after_npugraph_ex_fusions(module: fx.GraphModule, inputs: Any, config: Any) -> None:
    run_after_fusions(module)
    # npugraph_ex goes on to compute a concatenation's parts inside its result, as if none of
    # them were mutated to again.
    nodes = module.graph.nodes
    mutated = [
        x for node in nodes for x in get_mutated_arguments(node.target, node.args, node.kwargs)
    ]
    cats = module.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
    if get_storage_ids(get_fake_value(mutated)) & get_storage_ids(
        get_fake_value([(cat, cat.args[0]) for cat in cats])
    ):
        config.remove_cat_ops = False
