"""The norm kernel, with its quantization epilogue."""

from vllm_weft.ops.backends.triton.rms_norm import rms_norm

__all__ = ["rms_norm"]
