"""Patches to vLLM's compiler, which has no hook before a graph split or after a cache load."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Protocol

from torch import fx
from vllm.compilation.backends import VllmBackend
from vllm.compilation.caching import VllmSerializableFunction
from vllm.config import VllmConfig

# True inside `finalize_loading`, which may call the backend on a graph from the cache.
is_loading_from_cache = ContextVar("is_loading_from_cache", default=False)


class SubgraphCompilation(Protocol):
    graph: fx.GraphModule
    cache_key: str | None


def patch_backend_call(
    create_context: Callable[[VllmBackend, fx.GraphModule], AbstractContextManager[None]],
) -> None:
    """Run each `VllmBackend.__call__` inside `create_context(backend, full_graph)`."""
    call = VllmBackend.__call__

    @functools.wraps(call)
    def wrapper(backend: VllmBackend, graph: fx.GraphModule, example_inputs: Any) -> Any:
        with create_context(backend, graph):
            return call(backend, graph, example_inputs)

    VllmBackend.__call__ = wrapper


def patch_finalize_loading(on_loaded: Callable[[VllmConfig, str], None]) -> None:
    """Call `on_loaded(vllm_config, prefix)` after a compiled model is loaded from the cache."""
    finalize_loading = VllmSerializableFunction.finalize_loading

    @functools.wraps(finalize_loading)
    def wrapper(function: VllmSerializableFunction, vllm_config: VllmConfig) -> None:
        token = is_loading_from_cache.set(True)
        try:
            finalize_loading(function, vllm_config)
        finally:
            is_loading_from_cache.reset(token)
        on_loaded(vllm_config, function.prefix)

    VllmSerializableFunction.finalize_loading = wrapper


@contextlib.contextmanager
def intercept_subgraphs(
    backend: VllmBackend,
    create_context: Callable[[fx.GraphModule, Any], AbstractContextManager[SubgraphCompilation]],
) -> Iterator[None]:
    """Compile each subgraph inside `create_context(subgraph, compile_range)`.

    The context's value supplies the `graph` to compile, and receives its `cache_key`.
    """
    manager = backend.compiler_manager
    compile_graph = manager.compile

    def wrapper(graph: fx.GraphModule, *args: Any, compile_range: Any, **kwargs: Any) -> Any:
        with create_context(graph, compile_range) as subgraph:
            compiled = compile_graph(subgraph.graph, *args, compile_range=compile_range, **kwargs)
            keys = (
                key for key, artifact in manager.loaded_artifacts.items() if artifact is compiled
            )
            subgraph.cache_key = next(keys, None)
        return compiled

    manager.compile = wrapper
    try:
        yield
    finally:
        del manager.compile
