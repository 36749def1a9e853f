"""Builds and checks an installed C library: a prefix with include/ and lib/."""

import os
import shutil
from pathlib import Path

from tools.build import CORES
from tools.interface import declared_functions
from tools.manifest import ROOT

from .support import exported_symbols, need_modules, need_programs, needed_libraries, run

SYSTEM_LIBRARIES = {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++"}
STRICT_C = "-Wall -Wextra -Wpedantic -Werror"
ABI_CASES = sorted(ROOT.glob("tests/*/abi_cases.cpp"))


def cmake_build(source, build, *options):
    need_programs("cmake")
    run("cmake", "-S", source, "-B", build, *options)
    run("cmake", "--build", build, "--parallel", os.environ.get("MAX_JOBS", CORES))


def install_with_cmake(folder, *options):
    """From a copy of gemm-kernels/ with nothing around it."""
    source = shutil.copytree(ROOT / "gemm-kernels", folder / "source")
    cmake_build(source, folder / "build", *options)
    run("cmake", "--install", folder / "build", "--prefix", folder / "prefix")
    return folder / "prefix"


def check_linkage(prefix):
    need_programs("nm", "readelf")
    need_modules("pycparser")
    library = prefix / "lib" / "libgemm_kernels.so"
    assert exported_symbols(library) == declared_functions()
    needed = {name for name in needed_libraries(library) if not name.startswith("ld-linux")}
    assert "libc" in needed and needed <= SYSTEM_LIBRARIES


def check_example(prefix, build):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={STRICT_C}"]
    cmake_build(ROOT / "examples" / "c", build, *options)
    assert run(build / "example").count("on the CPU: ok") == 2


def check_contract(prefix, folder, *flags):
    need_programs("g++")
    source, program = Path(__file__).with_name("abi_contract.cpp"), folder / "abi_contract"
    library = [f"-L{prefix}/lib", "-lgemm_kernels", f"-Wl,-rpath,{prefix}/lib", "-pthread"]
    cases = [word for path in ABI_CASES for word in ("-include", path)]
    run("g++", "-std=c++20", *flags, f"-I{prefix}/include", *cases, source, *library, "-o", program)
    assert "checks hold" in run(program)
