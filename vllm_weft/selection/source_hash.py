"""What compiled code and calibration both depend on: the plugin's source, and the CPU."""

import functools
import hashlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from vllm_weft import extensions, settings

PACKAGE = Path(settings.__file__).parent


@functools.cache
def _hash_package(package: Path) -> str:
    """Hash the Python source, Triton kernels included, data files and built C++ kernels."""
    digest = hashlib.sha256()
    for path in (package, *sorted(package.rglob("*"))):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(path.relative_to(package).as_posix().encode())
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _find_extension_sources() -> Iterator[Path]:
    """The top-level package, or the single module, behind each entry point."""
    for group in (extensions.BACKENDS, extensions.PASSES):
        for entry in extensions.get_entry_points(group):
            if spec := importlib.util.find_spec(entry.module.partition(".")[0]):
                yield from map(Path, spec.submodule_search_locations or [str(spec.origin)])


def describe_cpu_target() -> object:
    """Inductor's C++ code is for this CPU's vector width, and is built with `-march=native`."""
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return None
    capabilities = torch.cpu.get_capabilities()
    features = sorted(name for name, value in capabilities.items() if value is True)
    # ATEN_CPU_CAPABILITY lowers the vector width.
    names = "ATEN_CPU_CAPABILITY", "CXX", "TORCHINDUCTOR_CPP_MARCH"
    variables = [os.environ.get(name) for name in names]
    return capabilities["architecture"], features, variables


def hash_sources() -> str:
    return "".join(map(_hash_package, (PACKAGE, *_find_extension_sources())))
