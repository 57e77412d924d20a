"""C++ kernels from csrc/cpu/, in the library for this CPU's best instruction set."""

import functools
import importlib.util
from typing import Any

import torch

from vllm_weft.ops.registry import OPS

# In descending order.
_INSTRUCTION_SETS = "avx512_bf16", "avx512", "avx2", "default"
_REBUILD = "reinstall vllm-weft with WEFT_CPU_BUILD=native and a C++20 compiler on PATH"


def get_native_instruction_set() -> str:
    """PyTorch's choice, which ATEN_CPU_CAPABILITY can lower, refined by bf16 support."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if capability == "avx512" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return "avx512_bf16"
    return capability if capability in _INSTRUCTION_SETS else "default"


def find_libraries() -> dict[str, str]:
    """The path of each built library, by instruction set."""
    specs = {name: importlib.util.find_spec(f"{__name__}._{name}") for name in _INSTRUCTION_SETS}
    return {name: str(spec.origin) for name, spec in specs.items() if spec}


def get_instruction_set() -> str | None:
    """The best instruction set that was built and that this CPU runs."""
    supported = _INSTRUCTION_SETS[_INSTRUCTION_SETS.index(get_native_instruction_set()) :]
    return next((name for name in find_libraries() if name in supported), None)


@functools.cache
def _load_library() -> str | None:
    libraries = find_libraries()
    if not libraries:
        return f"the CPU kernels were not built; {_REBUILD}"
    if not (name := get_instruction_set()):
        return (
            f"the CPU kernels were built for {', '.join(libraries)}, and this CPU runs "
            f"{get_native_instruction_set()}; {_REBUILD}"
        )
    try:
        torch.ops.load_library(libraries[name])
    except OSError as error:
        return f"the CPU kernels do not load ({error.__cause__ or error}); {_REBUILD}"
    return None


def unavailable(device_type: str) -> str | None:
    return (
        _load_library() if device_type == "cpu" else f"the C++ kernels do not run on {device_type}"
    )


def get_kernel(name: str) -> Any:
    if reason := _load_library():
        raise ImportError(reason)
    return getattr(torch.ops.weft_cpu, name).default


def register_fast_paths(**kernels: str) -> None:
    """Dispatch each op directly to a kernel with its signature; see csrc/cpu/fast_path.cpp."""
    for op, name in kernels.items():
        if OPS[op].get_backend("cpu") == "cpu":
            get_kernel("register_fast_path")(f"weft::{op}", f"weft_cpu::{name}")
