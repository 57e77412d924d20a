"""One hash of the sources and settings, extensions included, that can change a compiled graph."""

import functools
import hashlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from vllm_weft import extensions, settings

PACKAGE = Path(settings.__file__).parent


@functools.cache
def _hash_sources(package: Path) -> str:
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


def compute_fingerprint() -> str:
    values = {
        name: setting.get() for name, setting in settings.ALL.items() if setting.affects_graph
    }
    sources = "".join(map(_hash_sources, (PACKAGE, *_find_extension_sources())))
    return hashlib.sha256(f"{sources}{values!r}".encode()).hexdigest()
