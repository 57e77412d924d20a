"""Loads a checkpoint's scales, and rejects tensors that its quantization config leaves out."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vllm_weft.ops.weight_format import WeightFormat
from vllm_weft.selection.cpu_support import QUANTIZATION_NEXT_STEP, raise_unsupported

# What vLLM fills an FP8 scale with before it loads.
UNLOADED_SCALE = torch.finfo(torch.float32).min


def create_scale_loader(
    load: Callable[..., Any], source: WeightFormat, target: WeightFormat, shape: tuple[int, int]
) -> Callable[..., Any]:
    """A `weight_loader` that repeats scales for smaller blocks, of a matrix of at most `shape`."""
    if source == target:
        return load
    num_rows, num_columns = target.get_scale_shape(*shape)

    @functools.wraps(load)
    def load_scale(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        scale = loaded_weight.repeat_interleave(source.block_n // target.block_n, -2)
        scale = scale.repeat_interleave(source.block_k // target.block_k, -1)
        return load(param, scale[..., :num_rows, :num_columns], *args, **kwargs)

    return load_scale


def check_scale_loaded(scale: Tensor, layer_name: str) -> None:
    """vLLM does not report the parameters that a quantized checkpoint lacks."""
    if scale.is_floating_point() and (scale == UNLOADED_SCALE).any():
        raise ValueError(
            f"The checkpoint's quantization_config covers {layer_name}, but it lacks a weight "
            "scale for that layer. List unquantized layers in ignored_layers or ignore."
        )


class _RejectFp8Casts(TorchFunctionMode):
    """vLLM's loaders would cast an FP8 weight into an unquantized layer, and may drop its scale."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is Tensor.copy_ and len(args) > 1 and isinstance(args[1], Tensor):
            target, source = args[:2]
            if source.dtype == torch.float8_e4m3fn and target.itemsize > 1:
                raise_unsupported(
                    f"an FP8 tensor of shape {list(source.shape)} in a layer that it keeps "
                    "unquantized: the LM head, an embedding, or one that the quantization_config "
                    "leaves out",
                    "Serve a checkpoint that stores that layer in 16 bits.",
                )
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def check_quantized_tensors() -> Iterator[None]:
    """For the time that a quantized checkpoint loads."""
    try:
        with _RejectFp8Casts():
            yield
    except (AttributeError, KeyError, ValueError) as error:
        # The name that a loader has failed to look up.
        pattern = r"no module or parameter named '(.*?)'|(?:^|attribute )'([\w.]+_scale\w*)'"
        if match := re.search(pattern, str(error)):
            raise_unsupported(
                f"the quantized tensor {match[1] or match[2]}, for which vLLM's model has no "
                "parameter",
                QUANTIZATION_NEXT_STEP,
            )
        raise
