"""Runs one pass on the graph that Inductor's post-grad passes see, and runs the result."""

from unittest import mock

import torch

from vllm_weft.compilation.base import Tokens
from vllm_weft.selection.plan import KernelPlan


def compile_with_pass(pass_class, function, *args, plan=None):
    """The rewritten function's results, the pass's outcome, and the ops left in the graph."""
    seen = {}

    def rewrite(graph):
        pass_ = pass_class(mock.MagicMock(), True)
        pass_.kernel_plan = plan or KernelPlan({pass_.name: Tokens()})
        seen["outcome"] = pass_.rewrite(graph, Tokens(1, 8))
        graph.lint()
        seen["ops"] = [node.target for node in graph.nodes if node.op == "call_function"]

    def compile_without_codegen(module, inputs, **_):
        from torch._inductor.compile_fx import _recursive_post_grad_passes
        from torch._inductor.fx_passes.post_grad import view_to_reshape
        from torch._inductor.virtualized import V

        view_to_reshape(module)
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            _recursive_post_grad_passes(module, is_inference=True)
        return torch._functorch.aot_autograd.make_boxed_func(module)

    def backend(module, inputs):
        from torch._inductor.compile_fx import compile_fx

        options = {
            "post_grad_custom_post_pass": rewrite,
            "enable_auto_functionalized_v2": False,
            "force_disable_caches": True,
        }
        return compile_fx(module, inputs, compile_without_codegen, options)

    torch.compiler.reset()
    for arg in args:
        if arg.dim() > 1 and arg.shape[0] == args[0].shape[0]:
            torch._dynamo.mark_dynamic(arg, 0)
    with torch.no_grad():
        results = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*args)
    return results, seen["outcome"], seen["ops"]
