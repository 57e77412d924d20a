import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode

from vllm_weft.compat import fx_tracing

aten = torch.ops.aten


def test_trace_decomposed_applies_inductor_decompositions_during_a_compilation():
    mode = FakeTensorMode()
    with mode, torch._guards.tracing(torch._guards.TracingContext(mode)):
        graph = fx_tracing.trace_decomposed(torch.nn.functional.gelu)

    targets = {node.target for node in graph.nodes}
    assert aten.erf.default in targets and aten.gelu.default not in targets


def test_disable_tracing_modes_leaves_fake_mode_and_the_python_dispatcher():
    def has_python_dispatcher():
        return torch._C._dispatch_tls_is_dispatch_key_included(
            torch._C.DispatchKey.PythonDispatcher
        )

    with FakeTensorMode(), enable_python_dispatcher():
        with fx_tracing.disable_tracing_modes():
            assert not isinstance(torch.ones(1), FakeTensor) and not has_python_dispatcher()
        assert isinstance(torch.ones(1), FakeTensor) and has_python_dispatcher()


def test_dispatch_mode_receives_the_overloads_of_a_torch_function():
    ops, x = [], torch.ones(2)

    class Recorder(fx_tracing.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops.append(op)
            return op(*args, **kwargs or {})

    with Recorder():
        x.sin()

    assert ops == [aten.sin.default]
