"""Builds and checks an installed C library: a prefix with include/ and lib/."""

import os
import shutil
from pathlib import Path

from tools.build import CORES
from tools.families import refusing_entry_points
from tools.interface import declared_functions
from tools.manifest import ROOT

from .support import exported_symbols, need_modules, need_programs, needed_libraries, run

SYSTEM_LIBRARIES = {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++"}
STRICT_C = "-Wall -Wextra -Wpedantic -Werror"
ABI_CASES = sorted(ROOT.glob("tests/*/abi_cases.cpp"))


def cmake_configure(source, build, *options):
    need_programs("cmake")
    # CI's CUDAHOSTCXX is the release's compiler, and a user of CMake has the system's.
    run("cmake", "-S", source, "-B", build, *options, env={"CUDAHOSTCXX": None})


def cmake_build(source, build, *options):
    cmake_configure(source, build, *options)
    run("cmake", "--build", build, "--parallel", os.environ.get("MAX_JOBS", CORES))


def install_with_cmake(folder, *options, left_out=()):
    """From a copy of gemm-kernels/ with nothing around it, and without those families."""
    source = shutil.copytree(ROOT / "gemm-kernels", folder / "source")
    for family in left_out:
        shutil.rmtree(source / "ops" / family)
    if left_out:
        (source / "abi" / "left_out.cpp").write_bytes(refusing_entry_points(left_out))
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


def build_example(prefix, build, *flags):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={STRICT_C} {' '.join(flags)}"]
    cmake_build(ROOT / "examples" / "c", build, *options)
    return build / "example"


def check_example(prefix, build, *flags):
    assert run(build_example(prefix, build, *flags)).count("on the CPU: ok") == 2


def check_contract(prefix, folder, *flags):
    need_programs("g++")
    source, program = Path(__file__).with_name("abi_contract.cpp"), folder / "abi_contract"
    library = [f"-L{prefix}/lib", "-lgemm_kernels", f"-Wl,-rpath,{prefix}/lib", "-pthread"]
    cases = [word for path in ABI_CASES for word in ("-include", path)]
    run("g++", "-std=c++20", *flags, f"-I{prefix}/include", *cases, source, *library, "-o", program)
    assert "checks hold" in run(program)
