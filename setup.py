"""Builds the CPU kernels in csrc/cpu/. Metadata is in pyproject.toml.

WEFT_CPU_BUILD chooses the libraries; docs/deployment.md lists its values.
"""

import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = "vllm_weft.ops.backends.cpu"
CSRC = Path("csrc/cpu")
VARIABLE = "WEFT_CPU_BUILD"
# The torch that vLLM 0.36 runs on. A build without isolation uses the installed one.
TORCH_REQUIREMENT = "torch==2.14.0"
# Apple's compiler has no OpenMP; there the kernels run on one thread.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []


class InstructionSet(NamedTuple):
    # ATen's name for its vector types.
    capability: str
    # The compiler's names, which are those of /proc/cpuinfo without underscores.
    features: tuple[str, ...] = ()


AVX2 = "avx2", "fma", "f16c"
AVX512 = *AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"
# In ascending order.
INSTRUCTION_SETS = {"default": InstructionSet("DEFAULT")}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {
        "avx2": InstructionSet("AVX2", AVX2),
        "avx512": InstructionSet("AVX512", AVX512),
        "avx512_bf16": InstructionSet("AVX512", (*AVX512, "avx512bf16")),
    }


def has_accelerator() -> bool:
    devices = "/dev/nvidiactl", "/dev/davinci_manager"
    # WSL has no such device file, and a container image may have nvidia-smi and no GPU.
    return any(map(os.path.exists, devices)) or (
        os.path.exists("/dev/dxg") and bool(shutil.which("nvidia-smi"))
    )


def get_native_instruction_set() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    features = set(cpuinfo.read_text().replace("_", "").split() if cpuinfo.exists() else ())
    return [name for name, flags in INSTRUCTION_SETS.items() if features >= set(flags.features)][-1]


def select_instruction_sets(choice: str) -> list[str]:
    if choice == "auto":
        choice = "none" if has_accelerator() else "native"
    presets = {"none": [], "native": [get_native_instruction_set()], "all": list(INSTRUCTION_SETS)}
    names = presets.get(choice, [name.strip() for name in choice.split(",")])
    if not set(names) <= INSTRUCTION_SETS.keys():
        raise SystemExit(
            f"{VARIABLE}={choice!r}: expected auto, native, all, none, or any of "
            f"{', '.join(INSTRUCTION_SETS)}, separated by commas."
        )
    return list(dict.fromkeys(names))


def create_extension(name: str, *, optional: bool) -> Extension:
    capability, features = INSTRUCTION_SETS[name]
    return Extension(
        f"{PACKAGE}._{name}",
        sources=[],
        depends=sorted(map(str, CSRC.iterdir())),
        include_dirs=[str(CSRC)],
        libraries=["c10", "torch_cpu"],
        define_macros=[("CPU_CAPABILITY", capability), (f"CPU_CAPABILITY_{capability}", None)],
        extra_compile_args=[
            *("-std=c++20", "-O2", "-g0", "-w", "-fvisibility=hidden"),
            *("-fno-strict-aliasing", "-fno-math-errno", "-fno-wrapv"),
            *OPENMP,
            *(f"-m{feature}" for feature in features),
            *(["-mno-avx256-split-unaligned-load"] if features else []),
        ],
        extra_link_args=OPENMP,
        language="c++",
        optional=optional,
    )


class BuildLibraries(build_ext):
    """Compiles each library as one unit, since parsing torch's headers takes most of the time."""

    def run(self) -> None:
        # The loader would take a library that an earlier build left, from older sources.
        for name in INSTRUCTION_SETS.keys() - set(NAMES):
            Path(self.get_ext_fullpath(f"{PACKAGE}._{name}")).unlink(missing_ok=True)
        super().run()

    def build_extensions(self) -> None:
        print(f"Compiling the CPU kernels for {', '.join(NAMES)} ({VARIABLE}={CHOICE}).")
        torch = Path(importlib.util.find_spec("torch").origin).parent
        self.parallel = self.parallel or os.cpu_count()
        includes = "".join(f'#include "{path.name}"\n' for path in sorted(CSRC.glob("*.cpp")))
        for extension in self.extensions:
            unit = Path(self.build_temp, f"{extension.name.rpartition('.')[2]}.cpp")
            if not unit.exists() or unit.read_text() != includes:
                unit.parent.mkdir(parents=True, exist_ok=True)
                unit.write_text(includes)
            extension.sources = [str(unit)]
            extension.include_dirs.append(str(torch / "include"))
            extension.library_dirs.append(str(torch / "lib"))
        super().build_extensions()


CHOICE = os.environ.get(VARIABLE, "").strip().lower() or "auto"
NAMES = select_instruction_sets(CHOICE)

setup(
    # By default a machine with no compiler still installs, and runs the PyTorch references.
    ext_modules=[create_extension(name, optional=CHOICE == "auto") for name in NAMES],
    cmdclass={"build_ext": BuildLibraries},
    # Declared here so that a build with no library does not download torch.
    setup_requires=[TORCH_REQUIREMENT] if NAMES and not importlib.util.find_spec("torch") else [],
)
