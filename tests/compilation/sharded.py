"""What the sequence-parallel tests run on each rank."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import vllm.model_executor.models.utils  # noqa: F401  (registers vLLM's chunk op)
from torch import fx
from vllm.compilation.backends import split_graph
from vllm.distributed import get_tp_group

from tests.support.graphs import RewrittenFunction
from vllm_weft.compilation.base import Outcome
from vllm_weft.compilation.passes.sequence_parallel import SequenceParallel, shard_by_token
from vllm_weft.selection.plan import KernelPlan

HIDDEN_SIZE = 16
NUM_TRACED_TOKENS = 24
TOKEN_COUNTS = (1, 2, 3, 5, 12)


def rms_norm(*args):
    return torch.ops.vllm_ir.rms_norm.default(*args)


def add_norm(*args):
    return torch.ops.vllm_ir.fused_add_rms_norm.default(*args)


def attention(x):
    return torch.ops.weft_test.attention.default(x)


@torch.library.custom_op("weft_test::attention", mutates_args=())
def _attention(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0).sin()


_attention.register_fake(torch.empty_like)


class ParallelLayers:
    """The layers of a tensor-parallel model, with replicated and per-rank weights."""

    def __init__(self) -> None:
        group = get_tp_group()
        self.name, self.rank, self.tp_size = (
            group.unique_name,
            group.rank_in_group,
            group.world_size,
        )
        shared, per_rank = (torch.Generator().manual_seed(seed) for seed in (100, self.rank))
        self.gamma, self.beta = torch.randn(2, HIDDEN_SIZE, generator=shared).unbind()
        self.gamma, self.beta = self.gamma * 0.2 + 1, self.beta.clone()
        self.matrix = torch.randn(HIDDEN_SIZE, HIDDEN_SIZE, generator=per_rank) / HIDDEN_SIZE**0.5

    def partial(self, x):
        return x @ self.matrix

    def all_reduce(self, x):
        return torch.ops.vllm.all_reduce(x, group_name=self.name)

    def project(self, x):
        return self.all_reduce(self.partial(x))

    def gather(self, shard, num_tokens):
        return torch.ops.vllm.all_gather(shard, 0, self.tp_size, group_name=self.name)[:num_tokens]

    def experts(self, x):
        """As vLLM's sequence-parallel MoE. The sum makes the padding rows matter."""
        shard = torch.ops.vllm.sequence_parallel_chunk_impl(x)
        return self.gather(self.partial(shard + shard.sum(0).sin()), x.shape[0])


class SplitFunction(RewrittenFunction):
    """Plans on the full graph and splits it at attention, as the engine does."""

    def __init__(self, only_savings: bool, rewrite=None, sharded: bool = True) -> None:
        compilation = SimpleNamespace(
            use_inductor_graph_partition=False, splitting_ops=["weft_test::attention"]
        )
        parallel = SimpleNamespace(tensor_parallel_size=get_tp_group().world_size)
        config = SimpleNamespace(compilation_config=compilation, parallel_config=parallel)
        self.pass_ = SequenceParallel(config, forced=not only_savings)
        self.pass_.kernel_plan = KernelPlan({"collective_overlap": "turned off"})
        self.sharded, self.shapes_at_splits = sharded, []
        super().__init__(rewrite or functools.partial(self.pass_.rewrite, tokens=None))

    def compile_whole(self, full_graph: fx.GraphModule, inputs):
        if self.sharded:
            self.pass_.plan(full_graph)
        split, subgraphs = split_graph(
            full_graph, self.pass_.config.compilation_config.splitting_ops
        )
        for subgraph in subgraphs:
            if not subgraph.is_splitting_graph:
                module = self.pass_.adapt(subgraph.graph)
                fakes = [n.meta["example_value"] for n in module.graph.find_nodes(op="placeholder")]
                with torch._guards.tracing(
                    torch._guards.TracingContext(_get_fake_mode(full_graph))
                ):
                    compiled = self.backend(module, fakes)
                split.__dict__[subgraph.submod_name] = functools.partial(
                    self._run_subgraph, compiled
                )
        return split.forward

    def _run_subgraph(self, compiled, *args):
        results = compiled(*args)
        self.shapes_at_splits += [r.shape for r in results if isinstance(r, torch.Tensor)]
        return results


def _get_fake_mode(full_graph: fx.GraphModule):
    values = (node.meta.get("example_value") for node in full_graph.graph.nodes)
    return next(value.fake_mode for value in values if isinstance(value, torch.Tensor))


@dataclass
class Result:
    outcome: Outcome
    before: dict
    after: dict
    shapes_at_splits: list

    def get_before_after(self, metric: str) -> tuple[int, int]:
        return self.outcome.totals[f"{metric}_before"], self.outcome.totals[f"{metric}_after"]


def _create_inputs(num_tokens: int, dtype=torch.float32) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(num_tokens)
    return [
        torch.randn(num_tokens, HIDDEN_SIZE, generator=generator, dtype=dtype) for _ in range(2)
    ]


def check_rewrite(model, *, split=False, only_savings=False, static_num_tokens=None) -> Result:
    """Shard `model(layers, x, extra)`, and compare it with the original at each token count."""
    rewrite = functools.partial(
        shard_by_token,
        tp_size=get_tp_group().world_size,
        only_savings=only_savings,
        is_full_graph=True,
    )
    compiled = SplitFunction(only_savings) if split else RewrittenFunction(rewrite)
    return compare_with_original(model, compiled, static_num_tokens)


def compare_with_original(model, compiled, static_num_tokens=None) -> Result:
    layers = ParallelLayers()
    traced = _create_inputs(static_num_tokens or NUM_TRACED_TOKENS)
    compiled.trace(lambda x, extra: model(layers, x, extra), *traced, dynamic=not static_num_tokens)
    for num_tokens in [static_num_tokens] if static_num_tokens else TOKEN_COUNTS:
        shapes = compiled.shapes_at_splits = []
        actual = compiled(*_create_inputs(num_tokens))
        expected = model(layers, *_create_inputs(num_tokens))
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)
    return Result(compiled.outcome, compiled.before, compiled.after, shapes)
