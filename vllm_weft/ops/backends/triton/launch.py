"""Launches Triton kernels with low host overhead, and with programmatic dependent launch (PDL)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_weft.compat.torch_cuda import get_current_device, get_current_raw_stream
from vllm_weft.compat.triton_runtime import copy_without_pdl, has_backend, load_launcher
from vllm_weft.ops.backends.triton import pdl

INTERPRETED = bool(triton.knobs.runtime.interpret)
# Only Triton's NVIDIA backend has the launcher that `Kernel` calls directly.
_USES_JIT_LAUNCH = INTERPRETED or has_backend("ascend")
# A stride that follows the sequence length adds a key for each length, though it compiles nothing.
_MAX_KEYS = 4096


class _Specialization(NamedTuple):
    launcher: Callable[..., None]
    launcher_without_pdl: Callable[..., None]
    metadata: list[Any]
    constexpr_values: list[Any]


@functools.cache
def is_hopper_or_later() -> bool:
    return not INTERPRETED and torch.cuda.get_device_capability()[0] >= 9


@functools.cache
def get_num_sms() -> int:
    return 8 if INTERPRETED else torch.cuda.get_device_properties().multi_processor_count


@functools.cache
def get_shared_memory_bytes() -> int:
    if INTERPRETED:
        return 1 << 18
    properties: Any = torch.cuda.get_device_properties()
    return int(properties.shared_memory_per_block_optin)


# Triton's versions of these two are constexpr functions, which take microseconds on the host.


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@triton.jit
def wait_for_pdl(PDL: tl.constexpr, TRIGGER_EARLY: tl.constexpr = False) -> None:
    """Wait for the previous kernel, and let the next kernel start to prefetch its weights.

    Every program must call this before its first store. Other libraries' kernels assume that all
    but their direct predecessor have completed. So `TRIGGER_EARLY`, which starts the next kernel
    before this one waits, requires that the next kernel reads only constants before its own wait.
    """
    if PDL:
        if TRIGGER_EARLY:
            gdc_launch_dependents()
        gdc_wait()
        if not TRIGGER_EARLY:
            gdc_launch_dependents()


class Kernel:
    """A Triton kernel on a 1-D grid: `kernel(num_programs, *arguments, **constants)`.

    The first argument is a tensor and the last parameter is `PDL`, which is supplied here.
    Parameters in `do_not_specialize` change with the batch and never cause a compile.
    `device_asserts` keeps `tl.device_assert`. An `int` parameter has 32 bits. With the constant
    `launch_pdl=False`, the kernel starts only after its predecessor has completed. With no
    programs it only compiles.
    """

    def __init__(
        self,
        function: Callable[..., None],
        do_not_specialize: tuple[str, ...],
        device_asserts: bool,
    ) -> None:
        self.jit = triton.jit(function, do_not_specialize=do_not_specialize)
        self._names = self.jit.arg_names
        self._unspecialized_indices = [self._names.index(name) for name in do_not_specialize]
        types = function.__annotations__
        self._pointer_indices = [
            index
            for index, name in enumerate(self._names)
            if types.get(name) not in (int, float, tl.constexpr)
        ]
        self._options = {"debug": True, "sanitize_overflow": False} if device_asserts else {}
        self._specializations: dict[tuple[Any, ...], _Specialization] = {}
        # A `CompiledKernel` unloads its function when it is destroyed, and CUDA graphs use that.
        self._loaded: set[Any] = set()

    def __call__(self, num_programs: int, *arguments: Any, **constants: Any) -> None:
        launch_pdl = constants.pop("launch_pdl", True)
        if _USES_JIT_LAUNCH:
            self.jit[(num_programs,)](*arguments, **constants, PDL=False)
            return
        device = arguments[0].get_device()
        if device != get_current_device():
            with torch.cuda.device(device):
                return self(num_programs, *arguments, launch_pdl=launch_pdl, **constants)

        values, specialization_key = list(arguments), list(arguments)
        for index in self._pointer_indices:
            argument = arguments[index]
            if isinstance(argument, torch.Tensor):
                values[index] = address = argument.data_ptr()
                specialization_key[index] = (argument.dtype, address % 16)
            elif type(argument) is TensorDescriptor:
                specialization_key[index] = (argument.base.dtype, *argument.block_shape)
        for index in self._unspecialized_indices:
            specialization_key[index] = None
        key = (device, *specialization_key, *constants.items())
        if (specialization := self._specializations.get(key)) is None:
            if len(self._specializations) >= _MAX_KEYS:
                self._specializations.clear()
            specialization = self._specializations[key] = self._compile(arguments, constants)
        if not num_programs:
            return
        launcher, launcher_without_pdl, metadata, constexpr_values = specialization
        stream = get_current_raw_stream(device)
        with_collectives = pdl.has_collectives and is_hopper_or_later()
        if with_collectives:
            launch_pdl &= pdl.follows_own_kernel(stream)
        launcher = launcher if launch_pdl else launcher_without_pdl
        launcher(num_programs, 1, 1, stream, *metadata, *values, *constexpr_values)
        if with_collectives:
            pdl.record_launch(stream)

    def _compile(self, arguments: tuple[Any, ...], constants: dict[str, Any]) -> _Specialization:
        for name, argument in zip(self._names, arguments, strict=False):
            if type(argument) is int and argument >= 2**31:
                raise ValueError(f"{name}={argument}: sizes and strides must be below 2^31")
        constants["PDL"] = constants["launch_pdl"] = is_hopper_or_later()
        compiled = self.jit.warmup(*arguments, grid=(1,), **constants, **self._options)
        self._loaded.add(compiled)
        constexpr_values = [constants[name] for name in self._names[len(arguments) :]]
        launcher, metadata = load_launcher(compiled)
        return _Specialization(launcher, copy_without_pdl(launcher), metadata, constexpr_values)


def kernel(
    do_not_specialize: tuple[str, ...] = (), device_asserts: bool = False
) -> Callable[[Callable[..., None]], Kernel]:
    """Used in place of `triton.jit`."""
    return lambda function: Kernel(function, do_not_specialize, device_asserts)
