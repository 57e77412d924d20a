"""torch's private tracing and dispatch state, for code that runs during a compilation."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, fx
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode", "disable_tracing_modes", "trace_decomposed"]


def trace_decomposed(function: Callable[[Tensor], Tensor]) -> fx.Graph:
    """Trace `function` with Inductor's decompositions, outside any current compilation."""
    from torch._inductor.decomposition import select_decomp_table
    from torch._subclasses.fake_tensor import unset_fake_temporarily
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch._guards.tracing(None), unset_fake_temporarily():
        trace = make_fx(lambda x: function(x), select_decomp_table())
        return trace(torch.zeros(2, 2, device="cpu")).graph


@contextlib.contextmanager
def disable_tracing_modes() -> Iterator[None]:
    """Run ops on real tensors. Under the Python dispatcher, gloo's threads would deadlock."""
    with _disable_current_modes(), no_python_dispatcher():
        yield
