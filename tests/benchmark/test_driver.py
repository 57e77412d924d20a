import pytest

from vllm_weft.benchmark.driver import Driver
from vllm_weft.benchmark.engine import EngineSpec
from vllm_weft.benchmark.shapes import resolve_model


def test_a_shared_device_needs_an_explicit_cache_size_for_recurrent_state(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    spec = resolve_model(EngineSpec("qwen3.5-35b-a3b", [], num_kv_tokens=1024), num_layers=None)
    with pytest.raises(ValueError, match="Pass --kv-cache-memory-bytes"):
        Driver(spec)
