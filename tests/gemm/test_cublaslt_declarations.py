"""cublaslt/library.h declares a part of cuBLASLt itself. This holds it to NVIDIA's header."""

import os
import re
from pathlib import Path

from tools import conda
from tools.manifest import ROOT
from tools.toolchain import find_cuda, find_torch

from ..packaging.support import need_programs, run

HEADER = "ops/gemm/cublaslt/library.h"
DECLARATIONS = (ROOT / "gemm-kernels" / HEADER).read_text()
LOOKUPS = re.findall(
    r'find\(opened\.(\w+), "(\w+)"\)',
    (ROOT / "gemm-kernels" / HEADER).with_suffix(".cpp").read_text(),
)
CHECKS = Path(__file__).with_name("cublaslt_declarations.cpp").read_text() + "".join(
    f"SAME_FUNCTION({ours}, {theirs});\n" for ours, theirs in LOOKUPS
)
# One of each kind, by the name that the compiler must then print.
MISTAKES = {
    "OperationKey::sm_count": ("sm_count = 15", "sm_count = 14"),
    "Suggestion::waves": ("float waves", "int waves"),
    "Library::create_layout": ("uint64_t rows", "uint32_t rows"),
}


def nvidias_headers(cuda):
    """From the toolkit, from the wheel beside a CUDA torch, or else 100 KB from conda-forge."""
    wheels = find_torch().parent / "nvidia"
    for folder in (cuda.home, wheels / f"cu{cuda.version[0]}", wheels / "cublas"):
        if (folder / "include" / "cublasLt.h").is_file():
            return folder / "include"
    need_programs("micromamba")
    release = "cuda-version={}.{}".format(*cuda.version)
    return next(conda.install(["--no-deps", "libcublas-dev", release]).rglob("cublasLt.h")).parent


def test_the_declarations_agree_with_nvidias_and_a_mistake_would_show(tmp_path):
    need_programs("nvcc")
    cuda = find_cuda()
    folders = [tmp_path, cuda.home / "include", nvidias_headers(cuda)]
    (tmp_path / "checks.cpp").write_text(CHECKS)
    (tmp_path / HEADER).parent.mkdir(parents=True)

    def compile_with(declarations, fails):
        (tmp_path / HEADER).write_text(declarations)
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only"]
        includes = [f"-I{folder}" for folder in folders]
        return run(*command, *includes, tmp_path / "checks.cpp", fails=fails)

    compile_with(DECLARATIONS, fails=False)
    wrong = DECLARATIONS
    for right, mistake in MISTAKES.values():
        wrong = wrong.replace(right, mistake)
    errors = [line for line in compile_with(wrong, fails=True).splitlines() if "error" in line]
    assert [name for name in MISTAKES if not any(name in line for line in errors)] == []


def test_no_declaration_escapes_the_check():
    constants = re.findall(r"(\w+) = \d", DECLARATIONS)
    assert sorted(constants) == sorted(re.findall(r"^SAME_VALUE\((?:\w+::)?(\w+),", CHECKS, re.M))
    functions = re.findall(r"\(\*(\w+)\)\(", DECLARATIONS)
    assert functions and sorted(functions) == sorted(ours for ours, _ in LOOKUPS)
