"""Whether a config's graphs reach the passes, and whether they replay from CUDA graphs."""

import abc
import os
import shutil
import sysconfig
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from vllm_weft.report.records import Tokens
from vllm_weft.selection.ranges import Selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# While a subgraph compiles, the token range that it is for.
compiling_range: ContextVar[Tokens | None] = ContextVar("compiling_range", default=None)


class CustomCompilerPlatform(abc.ABC):
    """Base of a platform that has its own compiler instead of Inductor, and its own layers."""

    @classmethod
    @abc.abstractmethod
    def adapt_selection(
        cls, name: str, config: "VllmConfig", select: Callable[[], Selection]
    ) -> Selection:
        """A feature's candidate range here. `select` gives the one of other platforms."""

    @classmethod
    @abc.abstractmethod
    def get_unsupported_compiler_reason(cls, config: "VllmConfig") -> str | None:
        """Why the compiler runs no passes for `config`, or None."""

    @classmethod
    @abc.abstractmethod
    def adapt_pass(cls, pass_class: type) -> type:
        """The variant of a `Pass` subclass that this compiler runs."""


def get_custom_compiler_platform() -> CustomCompilerPlatform | None:
    from vllm.platforms import current_platform

    return current_platform if isinstance(current_platform, CustomCompilerPlatform) else None


def get_uncompiled_reason(config: "VllmConfig") -> str | None:
    """Why no graph of `config` reaches the passes, or None."""
    compilation = config.compilation_config
    if compilation.mode.name != "VLLM_COMPILE":
        return f"vLLM does not compile this model: {_get_mode_cause(config)}"
    if platform := get_custom_compiler_platform():
        return platform.get_unsupported_compiler_reason(config)
    if compilation.backend != "inductor":
        return f"vLLM's compiler is {compilation.backend!r}, which runs no passes"
    return None


def get_uncompiled_class_reason() -> str | None:
    """The same for the model's class, in a worker that has loaded it with compilation on."""
    from vllm.compilation.counter import compilation_counter

    if compilation_counter.num_models_seen:
        return None
    return "vLLM does not compile this model: its class does not support torch.compile"


def _get_mode_cause(config: "VllmConfig") -> str:
    if config.model_config and config.model_config.enforce_eager:
        return "--enforce-eager is set"
    if config.device_config.device_type == "cpu":
        if config.lora_config:
            return "LoRA runs eagerly on a CPU"
        if reason := get_missing_compiler_reason():
            return reason
    return f"its compilation mode is {config.compilation_config.mode.name}"


def get_missing_compiler_reason() -> str | None:
    """Why Inductor cannot build CPU kernels on this machine, or None."""
    if not shutil.which(os.environ.get("CXX", "g++")):
        return "Inductor needs g++ or $CXX"
    if not os.path.exists(header := os.path.join(sysconfig.get_path("include"), "Python.h")):
        return f"Inductor needs {header}, from Python's development package"
    return None


def get_max_captured_tokens(config: "VllmConfig") -> int:
    """Decode steps of up to this many tokens replay from a CUDA graph."""
    compilation = config.compilation_config
    return (compilation.max_cudagraph_capture_size or 0) if compilation.cudagraph_mode else 0
