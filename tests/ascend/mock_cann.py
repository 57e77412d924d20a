"""Builds a CANN that computes nothing, so that Ascend's packages import with no NPU.

    python tests/ascend/mock_cann.py DIRECTORY

Every CANN function that torch-npu or vllm-ascend links to returns success, and the chip has a name.
Schemas, meta kernels, fake tensors and the Triton compiler's front half are then the real ones.
"""

import os
import platform
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

CHIP = "Ascend910B3"


def _package(name: str) -> Path:
    return Path(find_spec(name).origin).parent


def _missing(pattern: str, directory: Path) -> set[str]:
    """What the loader cannot find for the packages' extension modules."""
    torch_npu = _package("torch_npu")
    modules = [*torch_npu.glob("_C.*.so"), *_package("vllm_ascend").glob("vllm_ascend_C.*.so")]
    path = os.pathsep.join(map(str, (directory, _package("torch") / "lib", torch_npu / "lib")))
    listing = subprocess.check_output(
        ["ldd", "-r", *modules], env=os.environ | {"LD_LIBRARY_PATH": path}, text=True
    )
    return set(re.findall(pattern, listing))


def _library(path: Path, source: str) -> None:
    command = ["cc", "-shared", "-fPIC", "-w", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


def build(home: Path) -> None:
    libraries = home / "lib64"
    libraries.mkdir(parents=True)
    for name in _missing(r"(\S+) => not found", libraries):
        _library(libraries / name, "")
    functions = _missing(r"undefined symbol: (?!_?Py)(\w+)", libraries) - {"aclrtGetSocName"}
    source = "".join(f"long {name}() {{ return 0; }}\n" for name in sorted(functions))
    _library(
        libraries / "libascendcl.so", f'{source}char* aclrtGetSocName() {{ return "{CHIP}"; }}'
    )
    for part in ("opp", "runtime", "compiler"):
        (home / part).mkdir()
    version = home / f"{platform.machine()}-linux" / "ascend_toolkit_install.info"
    version.parent.mkdir()
    version.write_text("version=9.1.0\n")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
