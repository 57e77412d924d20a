"""Real engine configs, with no engine, that describe a CUDA machine."""

from unittest import mock

from vllm import EngineArgs
from vllm.config import CUDAGraphMode

from tests.support.engine import SMALL_ENGINE


def create_cuda_config(model, monkeypatch, **arguments):
    """A config as on a GPU, with the default CUDA graphs."""
    config = EngineArgs(model=str(model), **SMALL_ENGINE | arguments).create_engine_config()
    config.device_config.device_type = "cuda"
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config.max_cudagraph_capture_size = 16
    monkeypatch.setattr("vllm.platforms.current_platform", mock.Mock())
    return config
