"""The weight formats of the matmul ops: their descriptor, and the dequantization that defines them.

| `values.dtype` | Elements | `scale.dtype` |
|---|---|---|
| the activations' | unquantized | no scale |
| float8_e4m3fn | FP8 | float32 |
| uint8 | MXFP4: two E2M1 a byte, the even column in the low bits | uint8, an E8M0 exponent |

Tensors are laid out as in checkpoints. Kernels assume that no element or scale is NaN.
csrc/cpu/weight_format.h has the same descriptor.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vllm_weft.ops import checks

MXFP4_BLOCK_K = 32
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E8M0_BIAS = 127
SCALE_DTYPES = {torch.float8_e4m3fn: torch.float32, torch.uint8: torch.uint8}
# Kernels decode this many columns at a time.
DECODE_WIDTH = 16


class WeightFormat(NamedTuple):
    """One scale serves `block_n` rows by `block_k` columns. A `block_k` of 0 is a whole row."""

    dtype: torch.dtype
    block_n: int = 1
    block_k: int = 0

    @property
    def pack_factor(self) -> int:
        return 2 if self.dtype == torch.uint8 else 1

    def get_scale_shape(self, *shape: int) -> tuple[int, ...]:
        """For an unpacked `shape`. The last block of each dimension may be partial."""
        *leading, num_rows, num_columns = shape
        num_column_blocks = -(-num_columns // self.block_k) if self.block_k else 1
        return *leading, -(-num_rows // self.block_n), num_column_blocks


FP8_CHANNEL = WeightFormat(torch.float8_e4m3fn)
FP8_BLOCK = WeightFormat(torch.float8_e4m3fn, 128, 128)
MXFP4 = WeightFormat(torch.uint8, 1, MXFP4_BLOCK_K)


class PackedWeight(NamedTuple):
    """An `[out_features, in_features]` matrix and its bias, or one of each for every expert."""

    values: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None
    block_n: int = 1
    block_k: int = 0

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(self.values.dtype, self.block_n, self.block_k)

    @property
    def shape(self) -> tuple[int, ...]:
        """The unpacked shape."""
        shape = self.values.shape
        return *shape[:-1], *(size * self.format.pack_factor for size in shape[-1:])

    def select_expert(self, index: int) -> "PackedWeight":
        scale, bias = (
            None if tensor is None else tensor[index] for tensor in (self.scale, self.bias)
        )
        return self._replace(values=self.values[index], scale=scale, bias=bias)

    def dequantize(self) -> Tensor:
        """The matrix in fp32."""
        if self.scale is None:
            return self.values.float()
        if self.values.dtype == torch.uint8:
            magnitudes = torch.tensor(E2M1_MAGNITUDES, device=self.values.device)
            codes = torch.stack((self.values & 15, self.values >> 4), -1).flatten(-2)
            elements = torch.cat((magnitudes, -magnitudes))[codes.int()]
            scale = torch.exp2(self.scale.float() - E8M0_BIAS)
        else:
            elements, scale = self.values.float(), self.scale
        num_rows, num_columns = elements.shape[-2:]
        scale = scale.repeat_interleave(self.block_n, -2)[..., :num_rows, :]
        return elements * scale.repeat_interleave(self.block_k or 1, -1)[..., :num_columns]

    def project(self, x: Tensor) -> Tensor:
        """`x @ matrix.T + bias` in fp32."""
        bias = None if self.bias is None else self.bias.float()
        return functional.linear(x.float(), self.dequantize(), bias)

    def check(self, name: str, bias_name: str, x: Tensor) -> str | None:
        """Raise if it is invalid for the activations `x`; return why no kernel supports it."""
        scale_name, dtype = f"{name}_scale", self.values.dtype
        tensors = {name: self.values, scale_name: self.scale, bias_name: self.bias}
        checks.check_same_device(x=x, **tensors)
        checks.check_shape(bias_name, self.bias, self.shape[:-1])
        checks.check_dtype(bias_name, self.bias, x.dtype)
        if self.block_n < 1 or self.block_k < 0:
            raise ValueError(
                f"block_n={self.block_n} must be positive, and block_k={self.block_k} 0 or more"
            )
        if self.scale is None:
            checks.check_dtype(f"{name} without {scale_name}", self.values, x.dtype)
        elif dtype not in SCALE_DTYPES:
            raise ValueError(f"{name} with a scale must be float8_e4m3fn or uint8, not {dtype}")
        else:
            checks.check_dtype(scale_name, self.scale, SCALE_DTYPES[dtype])
            checks.check_shape(scale_name, self.scale, self.format.get_scale_shape(*self.shape))
            if self.shape[-1] % DECODE_WIDTH or self.block_k % DECODE_WIDTH:
                return (
                    f"in_features={self.shape[-1]} or block_k={self.block_k} "
                    f"is not a multiple of {DECODE_WIDTH}"
                )
            if self.block_n.bit_count() != 1:
                return f"block_n={self.block_n} is not a power of two"
        if not self.values.numel():
            return f"{name} is empty"
        if not all(tensor is None or tensor.is_contiguous() for tensor in tensors.values()):
            return f"{name}, {scale_name} or {bias_name} is not contiguous"
        return checks.get_unsupported_tensor_reason(x)


def quantize_weight(weight: Tensor, weight_format: WeightFormat) -> PackedWeight:
    """Round to nearest, with each block's scale set by its largest magnitude."""
    dtype, block_n, block_k = weight_format
    if dtype not in SCALE_DTYPES:
        return PackedWeight(weight.to(dtype))
    num_rows, num_columns = weight.shape[-2:]
    width = block_k or num_columns
    padded = functional.pad(weight.float(), (0, -num_columns % width, 0, -num_rows % block_n))
    blocks = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, block_n))
    is_mxfp4 = dtype == torch.uint8
    max_element = E2M1_MAGNITUDES[-1] if is_mxfp4 else torch.finfo(dtype).max
    scale = (blocks.abs().amax((-3, -1)) / max_element).clamp(min=2.0**-100)
    if is_mxfp4:
        scale = scale.log2().ceil().exp2()
    elements = (blocks / scale[..., None, :, None]).view_as(padded)[..., :num_rows, :num_columns]
    if not is_mxfp4:
        return PackedWeight(elements.to(dtype).contiguous(), scale, None, block_n, block_k)
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=weight.device)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    codes = (torch.bucketize(elements.abs(), midpoints) + 8 * (elements < 0)).to(dtype)
    exponents = (scale.log2().round() + E8M0_BIAS).to(dtype)
    return PackedWeight(codes[..., ::2] | codes[..., 1::2] << 4, exponents, None, block_n, block_k)
