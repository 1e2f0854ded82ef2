"""Builds fastlm._C with ninja. It links neither PyTorch nor CUDA.

FASTLM_SANITIZE=1 adds AddressSanitizer and UBSan. FASTLM_EMULATE=1 builds the AVX-512 kernels out of AVX2
instructions, so that their logic can be tested on any x86 machine.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

COMPILER = os.environ.get("CXX", "c++")
EMULATE = os.environ.get("FASTLM_EMULATE") == "1"
SANITIZE = os.environ.get("FASTLM_SANITIZE") == "1"
SOURCES = Path(__file__).resolve().parent / "csrc"


def instruction_sets() -> dict[str, str]:
    """Compiler flags for each set, oldest first."""
    sets = {"baseline": "-DFASTLM_VECTOR_BYTES=16"}
    if platform.machine() == "x86_64":
        avx2 = "-mavx2 -mfma -mprfchw -mtune=haswell"
        wide = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mtune=skylake-avx512 -mprefer-vector-width=512"
        avx512 = avx2 if EMULATE else f"{avx2} {wide}"
        sets["avx2"] = f"{avx2} -DFASTLM_VECTOR_BYTES=32"
        sets["avx512"] = f"{avx512} -DFASTLM_VECTOR_BYTES=64"
        sets["avx512_bf16"] = f"{sets['avx512']} -DFASTLM_BF16_PAIRS" + (
            "" if EMULATE else " -mavx512bf16 -mavx512vnni"
        )
    return sets


def common_flags() -> str:
    flags = "-std=c++17 -O2 -ftree-vectorize -fPIC -fvisibility=hidden"
    flags += " -fno-math-errno -ffp-contract=fast -Wall -Wno-psabi"
    program = b"#include <omp.h>\nint main() { return !omp_get_max_threads(); }"
    probe = [*shlex.split(COMPILER), "-fopenmp", "-x", "c++", "-", "-o", os.devnull]
    if subprocess.run(probe, input=program, capture_output=True).returncode == 0:
        flags += " -fopenmp"
    else:
        print(
            f"warning: {COMPILER} has no OpenMP, so fastlm's CPU kernels will use one thread", file=sys.stderr
        )
    if EMULATE:
        flags += " -DFASTLM_EMULATE"
    if SANITIZE:
        flags += " -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    return flags


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        includes = shlex.join(
            f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))
        )
        # The linker keeps the first copy of an inline function from a shared header. With the oldest
        # instruction set first, that copy runs wherever any of its callers does.
        units = [(f"{source.stem}.o", source, includes) for source in sorted(SOURCES.glob("*.cpp"))]
        for name, flags in instruction_sets().items():
            units += [
                (f"{name}/{source.stem}.o", source, f"{flags} -DFASTLM_ISA={name}")
                for source in sorted(SOURCES.glob("cpu/*.cpp"))
            ]
        folder, common = Path(self.build_temp), common_flags()
        folder.mkdir(parents=True, exist_ok=True)
        libraries = "-undefined dynamic_lookup" if sys.platform == "darwin" else "-ldl"
        with open(folder / "build.ninja", "w") as file:
            writer = ninja.Writer(file)
            compile_command = (
                f"{COMPILER} {common} $flags {os.environ.get('CXXFLAGS', '')} -MMD -MF $out.d -c $in -o $out"
            )
            writer.rule("compile", compile_command, description="$out", depfile="$out.d", deps="gcc")
            writer.rule(
                "link",
                f"{COMPILER} {common} -shared $in {os.environ.get('LDFLAGS', '')} {libraries} -o $out",
                description="$out",
            )
            for target, source, flags in units:
                writer.build(target, "compile", str(source), variables={"flags": flags})
            writer.build("module.so", "link", [target for target, _, _ in units])
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", folder], check=True)
        destination = Path(self.get_ext_fullpath(extension.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(folder / "module.so"), str(destination))


setup(ext_modules=[Extension("fastlm._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
