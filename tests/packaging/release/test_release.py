"""What `make release` wrote, and a second build of it through pip."""

import re
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from tools import conda
from tools.files import digests, read_folder
from tools.load import load_package
from tools.manifest import ROOT, Manifest, read_toml
from tools.sources import HOPPER
from tools.toolchain import find_cuda, find_toolchain
from tools.variant import Variant

from ..c_library import check_contract
from ..support import (
    BACKEND,
    MAIN_JOB,
    clean_environment,
    commit_all,
    copy_files,
    copy_listed_files,
    need,
    need_programs,
    pip_install,
    run,
)
from ..wheels import check_installation, installed_package

RELEASE = ROOT / "dist" / "release"


@pytest.fixture(scope="module")
def wheel():
    need(RELEASE.is_dir(), "`make release`")
    [path] = RELEASE.glob("gemm_kernels-*-cp39-abi3-manylinux_2_28_*.whl")
    return path


@pytest.fixture(scope="module")
def unpacked(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder / "gemm_kernels"


def test_every_binary_is_manylinux_and_abi3_and_names_no_folder_of_this_machine(unpacked):
    from tools.release import abi_violations

    need((RELEASE / "c" / "cuda").is_dir(), "a release with CUDA")
    binaries = [*RELEASE.rglob("*.so"), *unpacked.rglob("*.so")]
    assert len(binaries) == 7
    for binary in binaries:
        assert abi_violations(binary) == []
        assert not re.search("RPATH|RUNPATH", run("readelf", "--dynamic", binary))
        for folder in (ROOT, sys.prefix):
            assert f"{folder}/".encode() not in binary.read_bytes(), binary


@pytest.mark.parametrize(
    ("code", "symbol"),
    [
        ("#include <unistd.h>\nint f() { return gettid(); }", "gettid"),
        ("#include <sstream>\nvoid f() { std::ostringstream(); }", "ostringstream"),
    ],
    ids=["glibc", "libstdc++"],
)
def test_the_check_refuses_newer_system_libraries(tmp_path, code, symbol):
    from tools.release import abi_violations

    source, binary = tmp_path / "new.cpp", tmp_path / "new.so"
    source.write_text(code)
    run("g++", "-shared", "-fPIC", source, "-o", binary)
    assert symbol in "".join(abi_violations(binary))


def test_errors_cross_the_partly_static_cxx_runtime(wheel, tmp_path):
    check_contract(RELEASE / "c" / "cpu", tmp_path)
    package = load_package(BACKEND, RELEASE / "build")
    with pytest.raises(ValueError, match="has shape"):
        package.gemm(torch.ones(2, 3), torch.ones(2, 4))


def test_the_released_variants_load(wheel):
    script = f"""{MAIN_JOB}
import kernels, pathlib
main_job(kernels.get_local_kernel(pathlib.Path({str(RELEASE)!r}), backend={BACKEND!r}))
"""
    run(sys.executable, "-c", script)


def test_the_wheel_works_in_a_clean_environment(wheel, tmp_path):
    python = clean_environment(tmp_path / "venv")
    pip_install(python, "--no-index", wheel)
    check_installation(python, tmp_path, BACKEND)


@pytest.mark.parametrize("torch_is_newer_by", [0, 1])
def test_the_wheel_takes_its_cuda_extension_only_beside_a_matching_torch(
    unpacked, torch_is_newer_by
):
    need_programs("nvcc")
    major = find_cuda().version[0]
    script = f"""{MAIN_JOB}
import ctypes
# What a torch with CUDA would have done.
ctypes.CDLL({str(find_cuda().library(f"libcudart.so.{major}"))!r})
torch.version.cuda = "{major + torch_is_newer_by}.0"
import gemm_kernels
main_job(gemm_kernels, "cpu")
print(gemm_kernels._ops.ops)
"""
    backend = "cpu" if torch_is_newer_by else "cuda"
    assert f"_gemm_kernels_{backend}_" in run(sys.executable, "-c", script, cwd=unpacked.parent)


def copy_most_objects(project):
    """Leaves pip the binding, and the smallest source of each kind that has private symbols."""
    for backend in ("cpu", "cuda"):
        variant = Variant(Manifest(), find_toolchain(backend))
        objects, kinds = variant.objects, set()
        for unit in sorted(variant.core, key=lambda unit: objects.path(unit).stat().st_size):
            kind = Path(unit.source).suffix, HOPPER in unit.source
            text = (ROOT / unit.source).read_text()
            has_code = "__global__" in text or unit.source.endswith(".cpp")
            if kind not in kinds and "namespace {" in text and has_code:
                kinds.add(kind)
            else:
                paths = (objects.path(unit, suffix) for suffix in (".o", ".log", ".json"))
                copy_files([path.relative_to(ROOT) for path in paths], project)
        assert backend == "cpu" or kinds >= {(".cpp", False), (".cu", False), (".cu", True)}


def test_pip_builds_the_same_bytes_from_the_listed_files_in_another_folder(
    unpacked, tmp_path, monkeypatch, from_scratch
):
    need_programs("git", "nvcc", "micromamba")
    monkeypatch.setenv("CXX", str(conda.manylinux_compiler()))
    monkeypatch.delenv("CUDAHOSTCXX", raising=False)
    project = copy_listed_files(tmp_path / "project")
    if not from_scratch:
        copy_most_objects(project)
    commit_all(project)
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    # Left alone, pip would run the package on the newest torch, which is several GB more.
    requirements = read_toml(ROOT / "pyproject.toml")["build-system"]["requires"]
    [same_torch] = [name for name in requirements if name.startswith("torch")]
    # The variable also reaches the build's own environment, which imports nothing of its torch.
    pip_install(python, f"git+file://{project}", same_torch, env={"PIP_COMPILE": "0"})

    files = read_folder(installed_package(python))
    assert any(name.startswith("_gemm_kernels_cuda_") for name in files)
    assert digests(files) == digests(read_folder(unpacked))
    check_installation(python, tmp_path, BACKEND)
