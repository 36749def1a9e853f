"""gemm-kernels/ builds alone."""

from ..c_library import check_contract, check_example, check_linkage, install_with_cmake
from ..support import need_programs, run

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]


def test_the_host_code_is_clean_under_the_sanitizers(tmp_path):
    flags = [f"-DCMAKE_CXX_FLAGS={' '.join(SANITIZERS)}", "-DCMAKE_CXX_FLAGS_RELEASE=-O1"]
    prefix = install_with_cmake(tmp_path, "-DGEMM_KERNELS_CUDA=OFF", *flags)
    assert "__asan_report" in run("nm", "-Du", prefix / "lib" / "libgemm_kernels.so")
    check_contract(prefix, tmp_path, *SANITIZERS)


def test_it_finds_nvcc_and_installs_a_cuda_library(tmp_path):
    need_programs("nvcc")
    prefix = install_with_cmake(tmp_path)
    assert b"sm_90a" in (prefix / "lib" / "libgemm_kernels.so").read_bytes()
    check_linkage(prefix)
    check_example(prefix, tmp_path / "example")
