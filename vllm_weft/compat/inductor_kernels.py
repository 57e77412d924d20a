"""Intercepts the C++ kernels of Inductor's generated modules, which bypass the dispatcher."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from torch._inductor.codecache import PyCodeCache


@contextlib.contextmanager
def intercept_cpp_kernels(call_kernel: Callable[..., None]) -> Iterator[None]:
    """Have each module that is loaded run `call_kernel(kernel, *args)` for `kernel(*args)`."""
    kernels = [
        (module, name, kernel)
        for module in dict.fromkeys(PyCodeCache.modules)
        for name, kernel in vars(module).items()
        if name.startswith("cpp_") and callable(kernel)
    ]
    for module, name, kernel in kernels:
        setattr(module, name, functools.partial(call_kernel, kernel))
    try:
        yield
    finally:
        for module, name, kernel in kernels:
            setattr(module, name, kernel)
