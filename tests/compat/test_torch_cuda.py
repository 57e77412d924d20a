import pytest
import torch

from vllm_weft.compat.torch_cuda import get_current_device, get_current_raw_stream


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")
def test_bindings_exist():
    assert callable(torch._C._cuda_getDevice)
    assert callable(torch._C._cuda_getCurrentRawStream)


@pytest.mark.gpu
def test_device_and_stream_match_the_public_api():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert get_current_device() == torch.cuda.current_device()
        assert get_current_raw_stream(get_current_device()) == stream.cuda_stream
