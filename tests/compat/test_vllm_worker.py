import ast
import importlib.util
import inspect
from pathlib import Path

import torch
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.v1.executor import multiproc_executor, uniproc_executor
from vllm.v1.worker import workspace
from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

from tests.compat.upstream import get_self_attributes, get_source
from vllm_weft.compat import vllm_worker


def test_worker_has_its_config_and_model_when_the_hooks_run():
    assert "vllm_config" in get_self_attributes(inspect.unwrap(WorkerBase.__init__))
    source = get_source(WorkerWrapperBase.init_worker)
    assert source.index("load_general_plugins()") < source.index("worker_class(")
    for module in (multiproc_executor, uniproc_executor):
        source = inspect.getsource(module)
        assert source.index(".load_model(") < source.index(".update_block_size_for_backend(")
    assert SupportsMultiModal._tower_model_names == ()


def test_workspace_growth_is_undone(monkeypatch):
    manager = workspace.WorkspaceManager(torch.device("cpu"))
    monkeypatch.setattr(workspace, "_manager", manager)
    (small,) = manager.get_simultaneous(((256,), torch.uint8))

    with vllm_worker.use_temporary_memory("cpu"):
        (large,) = manager.get_simultaneous(((1 << 20,), torch.uint8))

    (after,) = manager.get_simultaneous(((256,), torch.uint8))
    assert after.data_ptr() == small.data_ptr() != large.data_ptr()


def test_flashinfer_tunes_given_token_counts_and_forgets_them():
    """From its source, since importing it takes half a minute."""
    directory = Path(importlib.util.find_spec("flashinfer").origin).parent
    nodes = ast.walk(ast.parse((directory / "autotuner" / "autotuner.py").read_text()))
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}

    for name in ("tuning_buckets", "round_up"):
        assert name in ast.unparse(functions["autotune"].args)
    assert "self.profiling_cache.clear()" in ast.unparse(functions["clear_cache"])
