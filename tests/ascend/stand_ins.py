"""CPU kernels under the real schemas of Ascend's ops, so that its graphs run on CPU ranks."""

import sys
from types import SimpleNamespace

import torch
import torch_npu
from torch.nn.functional import rms_norm


def _norm(x, gamma, epsilon=1e-6):
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return rms_norm(x, gamma.shape, gamma, epsilon), rstd


def _add_norm(x1, x2, gamma, beta=None, epsilon=1e-6):
    y, rstd = _norm(x1 + x2, gamma, epsilon)
    return y if beta is None else y + beta, rstd, x1 + x2


def _dynamic_quant(x):
    scale = x.abs().amax(-1).float() / 127
    return (x / scale[..., None]).round().to(torch.int8), scale


def _mrope(positions, query, key, cos_sin_cache, head_size, *, mrope_section, rotary_mode="half"):
    """Written from torch-npu's description of the op."""
    angles = cos_sin_cache[positions].unflatten(-1, (2, -1))
    if any(mrope_section):
        parts = angles.split(mrope_section, -1)
        angles = torch.cat([part[axis] for axis, part in enumerate(parts)], -1)
    turn = torch.complex(*angles.float()[:, None].unbind(2))
    width, axis = cos_sin_cache.shape[1], -2 if rotary_mode == "half" else -1
    results = query.clone(), key.clone()
    for x in results:
        pairs = x.view(len(x), -1, head_size)[..., :width]
        pairs = pairs.unflatten(-1, (2, -1) if axis == -2 else (-1, 2))
        turned = torch.complex(*pairs.float().unbind(axis)) * turn
        pairs.copy_(torch.stack((turned.real, turned.imag), axis))
    return results


def install_npu_ops() -> None:
    if not torch._C._dispatch_has_kernel_for_dispatch_key("npu::npu_mrope", "CPU"):
        for name, kernel in {
            "npu_rms_norm": _norm,
            "npu_add_rms_norm": lambda x1, x2, gamma, *eps: _add_norm(x1, x2, gamma, None, *eps),
            "npu_dynamic_quant": _dynamic_quant,
            "npu_mrope": _mrope,
        }.items():
            torch.library.impl(f"npu::{name}", "CPU", kernel)


def install() -> None:
    """All that a rank needs in the place of a device. Call it before vLLM's plugins load."""
    from vllm.distributed import parallel_state
    from vllm.model_executor.models import utils
    from vllm_ascend.platform import NPUPlatform

    install_npu_ops()
    for name, kernel in {
        "_C_ascend::npu_add_rms_norm_bias": _add_norm,
        "_C_ascend::npu_gemma_rms_norm": lambda x, gamma, *eps: _norm(x, 1 + gamma, *eps),
        "vllm::all_reduce": parallel_state.all_reduce,
        "vllm::all_gather": parallel_state.all_gather,
        "vllm::reduce_scatter": parallel_state.reduce_scatter,
        "vllm::sequence_parallel_chunk_impl": utils.sequence_parallel_chunk_impl,
        "vllm::quantize": lambda x, _, by, offset: (x * by + offset).round().to(torch.int8),
        "vllm::maybe_all_reduce_tensor_model_parallel": _maybe_all_reduce,
    }.items():
        torch.library.impl(name, "CPU", kernel)
    NPUPlatform.get_device_communicator_cls = lambda *_: f"{__name__}.Communicator"
    torch_npu.npu.set_compile_mode = lambda **_: None
    torch_npu.npu.current_stream = lambda *_: SimpleNamespace(stream_id=0)
    torch_npu.npu.Stream.__new__ = lambda *_, **__: None
    torch_npu.npu.current_device = lambda: 0
    torch_npu.npu.graph_pool_handle = lambda: (0, 0)
    # vllm-ascend's worker patches need more of CANN. Its config asks them this one question.
    sys.modules["vllm_ascend.patch.worker.patch_qwen3_5"] = SimpleNamespace(
        enable_dense_sp=lambda *_: False
    )


def _maybe_all_reduce(states, layer_name):
    from vllm_ascend.ops.register_custom_ops import _maybe_all_reduce_tensor_model_parallel_impl

    _maybe_all_reduce_tensor_model_parallel_impl(states, layer_name)


def Communicator(**kwargs):
    """vllm-ascend's is vLLM's base class, with a copy before the all-reduce."""
    from vllm.distributed.device_communicators.base_device_communicator import (
        DeviceCommunicatorBase,
    )

    communicator = DeviceCommunicatorBase(**kwargs)
    in_place = communicator.all_reduce
    communicator.all_reduce = lambda x: in_place(x.clone())
    return communicator
