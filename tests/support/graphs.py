"""Compiles a function as vLLM does, with a given rewrite instead of vLLM's passes."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape

from vllm_weft.compilation.base import Outcome


def count_ops(graph: fx.Graph) -> Counter[str]:
    """Count calls by short name. A functionalized call counts as both its op and its wrapper."""
    targets = (
        target
        for node in graph.nodes
        if node.op == "call_function"
        for target in (node.target, *(a for a in node.args[:1] if hasattr(a, "_schema")))
    )
    return Counter(target.__name__.partition(".")[0] for target in targets)


def compile_once(function: Callable[..., Any], backend: Any, args: Any, dynamic: bool = True):
    """Trace once, without guards. Dimension 0 is dynamic where it equals that of `args[0]`."""
    torch._dynamo.reset()
    for arg in args if dynamic else ():
        if arg.dim() and len(arg) == len(args[0]):
            torch._dynamo.mark_dynamic(arg, 0)
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(
        function,
        backend=lambda gm, inputs, **_: backend(gm, inputs),
        fullgraph=True,
        dynamic=False,
        options=options,
    )
    with torch.no_grad():
        compiled(*args)
    return torch.no_grad()(compiled)


class RewrittenFunction:
    """A function whose ATen graphs go through `rewrite`, and then run node by node."""

    def __init__(self, rewrite: Callable[[fx.Graph], Outcome | None]) -> None:
        self.rewrite, self.outcome = rewrite, Outcome()
        self.before, self.after = Counter(), Counter()
        self.modules: list[fx.GraphModule] = []
        self.backend = aot_autograd(
            fw_compiler=self._compile,
            decompositions=select_decomp_table(),
            keep_inference_input_mutations=True,
        )

    def trace(self, function: Callable[..., Any], *args: Any, dynamic: bool = True) -> Self:
        self.function = compile_once(function, self.compile_whole, args, dynamic)
        return self

    def compile_whole(self, full_graph: fx.GraphModule, inputs: Any) -> Any:
        return self.backend(full_graph, inputs)

    def _compile(self, module: fx.GraphModule, inputs: Any) -> Any:
        view_to_reshape(module)
        self.before += count_ops(module.graph)
        self.outcome.add(self.rewrite(module.graph) or Outcome())
        self.after += count_ops(module.graph)
        module.graph.lint()
        module.recompile()
        self.modules.append(module)
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    @property
    def graph(self) -> fx.Graph:
        (module,) = self.modules
        return module.graph

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)
