"""Triton's interpreter for this process alone, rounding and asserting as a GPU does."""

import dataclasses
import os
from unittest import mock

import torch


def enable():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        import triton
        import triton.language as tl
        from triton.runtime import interpreter

    # The engines that tests start must not inherit the setting.
    triton.knobs.propagate_env = False
    triton.knobs.runtime.interpret = True

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)

    floats = {
        tl.float32: torch.float32,
        tl.float16: torch.float16,
        tl.bfloat16: torch.bfloat16,
        tl.float8e4nv: torch.float8_e4m3fn,
    }
    integers = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}

    def convert(values, source, target, rounding):
        """The interpreter truncates to bf16, and drops a carry when it rounds to FP8."""
        converted = torch.from_numpy(values.copy()).view(floats[source]).to(floats[target])
        return converted.view(integers[converted.itemsize]).numpy()

    interpreter._convert_float = convert
    _patch_language_once_per_launch(interpreter)


def _patch_language_once_per_launch(interpreter):
    """The interpreter patches `tl` at every device function call, which takes most of its time."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def reset_and_launch(executor, *args, **kwargs):
        patched_modules.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, reset_and_launch
