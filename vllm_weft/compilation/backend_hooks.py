"""Adds the full-graph stage and the report to vLLM's compiler, and the report to a warm start."""

import contextlib
import functools
from collections.abc import Iterator

from torch import fx
from vllm.compilation.backends import VllmBackend
from vllm.config import VllmConfig

from vllm_weft.compat import vllm_compiler
from vllm_weft.compilation.base import Tokens
from vllm_weft.compilation.pipeline import Pipeline
from vllm_weft.compilation.session import Session, create_unknown_record
from vllm_weft.report import report_cache
from vllm_weft.report.writer import write_records
from vllm_weft.selection.compiler import get_uncompiled_reason


@functools.cache
def install_hooks() -> None:
    vllm_compiler.patch_backend_call(_run_session)
    vllm_compiler.patch_finalize_loading(_write_cached_report)


@contextlib.contextmanager
def _run_session(backend: VllmBackend, graph: fx.GraphModule) -> Iterator[None]:
    config = backend.vllm_config
    if get_uncompiled_reason(config):
        yield
        return
    session = Session(Pipeline(config))
    session.rewrite_full_graph(graph)
    with vllm_compiler.intercept_subgraphs(
        backend, lambda subgraph, r: session.compile_subgraph(subgraph, Tokens(r.start, r.end))
    ):
        yield
    # A graph from the cache is already rewritten, so only its saved report is correct.
    if not vllm_compiler.is_loading_from_cache.get():
        records = session.create_records()
        report_cache.save_record(_get_report_key(config, backend.prefix), records)
        write_records(config, records, model=backend.prefix, cached=not session.has_compiled)


def _write_cached_report(config: VllmConfig, prefix: str) -> None:
    records = report_cache.load_record(_get_report_key(config, prefix)) or [
        create_unknown_record(name, Tokens(compile_range.start, compile_range.end))
        for compile_range in config.compilation_config.get_compile_ranges()
        for name in Pipeline(config).passes
    ]
    write_records(config, records, model=prefix, cached=True)


def _get_report_key(config: VllmConfig, prefix: str) -> str:
    """Unique, since vLLM gives each AOT-compiled model its own Inductor cache directory."""
    parallel = config.parallel_config
    return f"{prefix}-rank-{parallel.rank}-{parallel.data_parallel_index}"
