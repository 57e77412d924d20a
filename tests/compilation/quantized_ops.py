"""CPU ops with the buffers, layouts and row counts of vLLM's quantized CUDA matmuls."""

import torch
from torch import Tensor

GROUP_SIZE, ALIGNMENT = 4, 4
MATMULS, QUANTIZERS = {"weft_test::scaled_mm", "weft_test::sized_mm"}, {"weft_test::quantize"}


def compute_scales(x):
    return x.unflatten(1, (-1, GROUP_SIZE)).abs().amax(2) + 1


@torch.library.custom_op("weft_test::quantize", mutates_args=("values", "scales"))
def quantize(x: Tensor, values: Tensor, scales: Tensor) -> None:
    assert scales.stride() == (1, -(-len(x) // ALIGNMENT) * ALIGNMENT)
    scales.copy_(compute_scales(x))
    values.copy_(x / scales.repeat_interleave(GROUP_SIZE, 1))


@torch.library.custom_op("weft_test::scaled_mm", mutates_args=("out",))
def scaled_mm(out: Tensor, values: Tensor, weight: Tensor, scales: Tensor) -> None:
    assert scales.stride(0) == 1 or len(scales) == 1
    out.copy_(values * scales.repeat_interleave(GROUP_SIZE, 1) @ weight)


@torch.library.custom_op("weft_test::sized_mm", mutates_args=())
def sized_mm(x: Tensor, weight: Tensor, size_m: int) -> Tensor:
    assert size_m == len(x)
    return x @ weight


sized_mm.register_fake(lambda x, weight, size_m: x.new_empty(size_m, weight.shape[1]))


def multiply(values, weight, scales):
    out = torch.empty(values.shape[0], weight.shape[1])
    scaled_mm(out, values, weight, scales)
    return out


def run_with_kernel_scales(x, weight):
    num_rows, size = x.shape
    strides = 1, (num_rows + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    values, scales = (
        torch.empty(x.shape),
        torch.empty_strided((num_rows, size // GROUP_SIZE), strides),
    )
    quantize(x, values, scales)
    return multiply(values, weight, scales)


def run_with_decomposed_scales(x, weight, is_reversed=False):
    scales = compute_scales(x)
    values = (x.unflatten(1, (-1, GROUP_SIZE)) / scales[..., None]).flatten(1)
    columns = scales.t().contiguous()
    return multiply(values, weight, (columns.flip(1) if is_reversed else columns).t())


LINEARS = {
    "kernel scales": run_with_kernel_scales,
    "decomposed scales": run_with_decomposed_scales,
    "reversed scales": lambda x, weight: run_with_decomposed_scales(x, weight, True),
    "size_m": lambda x, weight: sized_mm(x, weight, x.shape[0]),
}
