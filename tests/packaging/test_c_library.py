"""The C libraries that `make build` writes. release/ tests the ones from CMake."""

import importlib.util
import os
import re
from pathlib import Path

import pytest

from tools.interface import declared_functions
from tools.manifest import ROOT
from tools.toolchain import find_cuda

from .c_library import ABI_CASES, STRICT_C, check_contract, check_example, check_linkage
from .support import need, need_modules, need_programs, run

# The query reaches cuBLASLt before it needs a GPU.
PLAIN_QUERY = """
#include <gemm_kernels.h>
#include <stdio.h>

int main(void) {
  static float values[3][64];
  const int64_t sizes[] = {8, 8};
  gk_tensor t[3];
  for (int i = 0; i < 3; ++i) {
    t[i] = (gk_tensor){sizeof *t, values[i], GK_FLOAT32, GK_CUDA, 0, 2, sizes, NULL};
  }
  const gk_operand a = {.struct_size = sizeof a, .data = &t[0]};
  const gk_operand b = {.struct_size = sizeof b, .data = &t[1]};
  const gk_gemm_args args = {.struct_size = sizeof args, .a = &a, .b = &b, .out = &t[2]};
  size_t size;
  if (gk_gemm_workspace_size(&args, NULL, &size) != GK_UNSUPPORTED) return 1;
  puts(gk_last_error());
  for (int i = 0; i < 3; ++i) t[i].device_type = GK_CPU;
  return gk_gemm_workspace_size(&args, NULL, &size);
}
"""

LIBRARY_QUERIES = """
#include <gemm_kernels.h>
#include <stdio.h>

#define QUERY(NAME, ...)                                                       \\
  {                                                                            \\
    const gk_##NAME##_args args = {.struct_size = sizeof args, __VA_ARGS__};   \\
    size_t size;                                                               \\
    if (gk_##NAME##_workspace_size(&args, NULL, &size) != GK_UNSUPPORTED) return 1; \\
    puts(gk_last_error());                                                     \\
  }

int main(void) {
  static float values[3][8];
  const int64_t sizes[] = {2, 2, 2}, window[] = {1};
  gk_tensor t[3];
  for (int i = 0; i < 3; ++i) {
    t[i] = (gk_tensor){sizeof *t, values[i], GK_FLOAT32, GK_CUDA, 0, i < 2 ? 3 : 2, sizes, NULL};
  }
  QUERY(pool, .x = &t[0], .out = &t[1], .window = window)
  QUERY(factorize, .kind = GK_QR, .a = &t[0], .factors = &t[1], .tau = &t[2])
  QUERY(fft, .axes = 1, .x = &t[0], .out = &t[1])
  QUERY(random, .out = &t[0])
  return 0;
}
"""


def built(backend):
    prefix = ROOT / "dist" / "c" / backend
    need(prefix.is_dir(), f"the {backend} library of `make build`")
    return prefix


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_it_exports_the_header_and_needs_only_the_system(backend):
    check_linkage(built(backend))


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_the_example_runs_on_the_cpu(backend, tmp_path):
    check_example(built(backend), tmp_path)


def test_broken_calls_are_refused(tmp_path):
    check_contract(built("cpu"), tmp_path)


def test_every_operation_has_a_call_to_break():
    need_modules("pycparser")
    cases = "".join(path.read_text() for path in ABI_CASES)
    checked = set(re.findall(r"CHECK_OPERATION\((\w+)", cases))
    declared = set(re.findall(r"gk_(\w+)_workspace_size", " ".join(declared_functions())))
    assert checked == declared, "add a CHECK_OPERATION to tests/FAMILY/abi_cases.cpp"


def link_to_the_cuda_library(source, program, *more):
    prefix = built("cuda")
    flags = ["-std=c99", *STRICT_C.split(), f"-I{prefix}/include", source, *more]
    flags += [f"-L{prefix}/lib", "-lgemm_kernels", f"-Wl,-rpath,{prefix}/lib"]
    run("gcc", *flags, "-o", program)
    return program


@pytest.fixture
def cuda_example(tmp_path):
    need_programs("nvcc")
    cuda = find_cuda()
    flags = ["-DEXAMPLE_CUDA", "-idirafter", cuda.home / "include"]
    flags += [cuda.library("libcudart_static.a"), "-ldl", "-lrt", "-pthread"]
    return link_to_the_cuda_library(ROOT / "examples/c/example.c", tmp_path / "example", *flags)


@pytest.fixture
def without_cublaslt(tmp_path):
    """An environment in which an empty file hides any cuBLASLt that is installed."""
    need_programs("nvcc")
    (tmp_path / f"libcublasLt.so.{find_cuda().version[0]}").touch()
    return {"LD_LIBRARY_PATH": tmp_path}


def test_a_missing_cublaslt_is_named(without_cublaslt, tmp_path):
    (tmp_path / "query.c").write_text(PLAIN_QUERY)
    program = link_to_the_cuda_library(tmp_path / "query.c", tmp_path / "query")
    assert "need cuBLASLt" in run(program, env=without_cublaslt)


def test_each_missing_library_of_the_toolkit_is_named(tmp_path):
    need_programs("nvcc")
    major = find_cuda().version[0] - 1
    files = {"cuDNN": 9, "cuSOLVER": major, "cuFFT": major, "cuRAND": 10}
    for name, version in files.items():
        (tmp_path / f"lib{name.lower()}.so.{version}").touch()  # hides any that is installed
    (tmp_path / "query.c").write_text(LIBRARY_QUERIES)
    program = link_to_the_cuda_library(tmp_path / "query.c", tmp_path / "query")
    output = run(program, env={"LD_LIBRARY_PATH": tmp_path})
    assert re.findall(r"need (\w+) \(.*too short", output) == list(files)


@pytest.mark.gpu
def test_only_plain_products_need_cublaslt(cuda_example, without_cublaslt):
    output = run(cuda_example, env=without_cublaslt, fails=True)
    assert "FP8 product on the GPU: ok" in output and "need cuBLASLt" in output


def test_the_cuda_example_reports_a_missing_gpu(cuda_example):
    assert "error: " in run(cuda_example, env={"CUDA_VISIBLE_DEVICES": ""}, fails=True)


@pytest.mark.gpu
def test_the_cuda_example_runs_on_its_own_stream(cuda_example):
    # The plain product opens cuBLASLt, which may be installed only among torch's dependencies.
    wheels = importlib.util.find_spec("nvidia")
    roots = [find_cuda().home, *map(Path, wheels.submodule_search_locations if wheels else [])]
    folders = [str(path.parent) for root in roots for path in root.rglob("libcublasLt.so.*")]
    path = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))
    assert run(cuda_example, env={"LD_LIBRARY_PATH": path}).count("on the GPU: ok") == 2
