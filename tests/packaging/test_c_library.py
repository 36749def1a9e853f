"""The C libraries that `make build` writes. release/ tests the ones from CMake."""

import importlib.util
import os
from pathlib import Path

import pytest

from tools.manifest import ROOT
from tools.toolchain import find_cuda

from .c_library import check_contract, check_example, check_linkage
from .support import need, need_programs, run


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


@pytest.fixture
def cuda_example(tmp_path):
    need_programs("nvcc")
    prefix, cuda, program = built("cuda"), find_cuda(), tmp_path / "example"
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-DEXAMPLE_CUDA", f"-I{prefix}/include"]
    flags += ["-idirafter", cuda.home / "include", ROOT / "examples/c/example.c"]
    flags += [f"-L{prefix}/lib", "-lgemm_kernels", f"-Wl,-rpath,{prefix}/lib"]
    run(
        "gcc", *flags, cuda.library("libcudart_static.a"), "-ldl", "-lrt", "-pthread", "-o", program
    )
    return program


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
