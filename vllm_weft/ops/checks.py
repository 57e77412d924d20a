"""Argument checks that ops share. They run on every call, so they stay cheap."""

import functools

from torch import Tensor, bfloat16, cuda, device, dtype, float16, float32, int32, int64

KERNEL_DTYPES = (bfloat16, float16, float32)
INDEX_DTYPES = (int32, int64)
FP8_CAPABILITY = 8, 9
NO_FP8_REASON = "Triton writes FP8 only from compute capability 8.9"


def check_same_device(**tensors: Tensor | None) -> None:
    """Raise unless every tensor is on the first one's device."""
    first_device = None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if first_device is None:
            first_name, first_device = name, tensor.device
        elif tensor.device != first_device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first_device}")


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}")


def check_dtype(name: str, tensor: Tensor | None, expected: dtype) -> None:
    if tensor is not None and tensor.dtype != expected:
        raise ValueError(f"{name} must be {expected}, not {tensor.dtype}")


def check_attention_args(num_heads: int, num_kv_heads: int, window: int) -> None:
    if not num_kv_heads or num_heads % num_kv_heads:
        raise ValueError(f"num_heads={num_heads} is not a multiple of num_kv_heads={num_kv_heads}")
    if window < 0:
        raise ValueError(f"window is {window}; expected 0 or more")


def check_sequences(
    query_start_loc: list[int], seq_lens: list[int], num_tokens: int, max_seq_len: int
) -> None:
    """Raise unless each request's tokens are inside the query and its block table."""
    if sorted(bounds := [0, *query_start_loc, num_tokens]) != bounds:
        raise IndexError(
            f"query_start_loc={query_start_loc} decreases, or is outside [0, {num_tokens}]"
        )
    for seq_len in seq_lens:
        if not 0 <= seq_len <= max_seq_len:
            raise IndexError(f"seq_len={seq_len} is outside the block table")


def get_unsupported_tensor_reason(*tensors: Tensor | None) -> str | None:
    """Why no kernel supports the dtype or last stride of one of `tensors`, or None."""
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.dtype not in KERNEL_DTYPES:
            return f"no kernel for {tensor.dtype}"
        if tensor.stride(-1) != 1:
            return f"the last dimension has stride {tensor.stride(-1)}; expected 1"
    return None


@functools.cache
def get_unsupported_fp8_reason(tensor_device: device) -> str | None:
    """Why no kernel writes FP8 on `tensor_device`, or None."""
    if tensor_device.type == "cuda" and cuda.get_device_capability(tensor_device) < FP8_CAPABILITY:
        return NO_FP8_REASON
    return None
