"""build.toml against the tree, the official parser and the CMake build."""

import ast
import re
import sys

from tools import sources
from tools.load import find_variant
from tools.manifest import ROOT, Manifest

from .support import BACKEND, MAIN_JOB, exported_symbols, need_modules, need_programs, run

SOURCE_SUFFIXES = {".cpp", ".cu", ".cuh", ".h"}


def test_the_official_parser_accepts_it():
    need_modules("kernels")
    from kernels._rust import Build

    assert sorted(map(str, Build.open(ROOT).general.backends)) == ["cpu", "cuda"]


def test_edition_6_means_the_same_to_the_official_parser_and_to_the_tools(tmp_path):
    need_modules("kernels")
    from kernels._rust import Build

    text = (ROOT / "build.toml").read_text().replace("edition = 5", "edition = 6")
    (tmp_path / "build.toml").write_text(text.replace('backend = "', 'language = "cpp-'))
    for backend in map(str, Build.open(tmp_path).general.backends):
        assert Manifest(tmp_path).sections(backend) == Manifest().sections(backend)


def test_it_lists_every_source_once():
    paths = [*(ROOT / "gemm-kernels").rglob("*"), *(ROOT / "torch-ext").rglob("*")]
    present = [p.relative_to(ROOT).as_posix() for p in paths if p.suffix in SOURCE_SUFFIXES]
    assert sorted(Manifest().files("cuda")) == sorted(present)


def test_the_listed_files_alone_make_a_working_package_without_the_loader(other_version):
    script = f"""{MAIN_JOB}
import pathlib, sys
sys.modules["kernels"] = None
from tools.load import load_package
main_job(load_package(build=pathlib.Path("build").resolve()))
"""
    run(sys.executable, "-c", script, cwd=other_version.parent)


def test_its_lists_are_those_that_make_format_writes():
    text = (ROOT / "build.toml").read_text()
    assert text == sources.with_source_lists(text)


def test_cmake_compiles_each_file_as_it_does():
    cmake = (ROOT / "gemm-kernels" / "CMakeLists.txt").read_text()
    values = dict(re.findall(r'set\((\w+) "(.*)"\)', cmake))
    assert (values["host_pattern"], values["hopper_pattern"]) == (sources.HOST, sources.HOPPER)
    cmake = cmake.replace("${GEMM_KERNELS_CAPABILITIES}", values["all_capabilities"])
    groups = re.findall(r'add_cuda_sources\("(.*)" \$\{(\w+)_sources', cmake)
    in_cmake = {arch: sources.source_lists()[group] for arch, group in groups}
    sections = [section for section in Manifest().sections("cuda") if section.capabilities]
    assert in_cmake == {" ".join(section.capabilities): section.files for section in sections}


def test_each_gpu_in_the_docs_has_code():
    built = {c for section in Manifest().sections("cuda") for c in section.capabilities}
    machine_code = [float(re.match(r"[\d.]+", capability)[0]) for capability in built]
    ptx = [float(c.removesuffix("+PTX")) for c in built if c.endswith("+PTX")]
    cells = re.findall(r"^\| (\d[\d.x, ]+) \|", (ROOT / "docs/support.md").read_text(), re.M)
    claimed = [float(each.replace("x", "0")) for cell in cells for each in cell.split(",")]
    assert 9.0 in claimed
    for gpu in claimed:
        is_jetson = gpu in (8.7, 11.0)  # which runs no other GPU's machine code
        older = [code for code in machine_code if int(gpu) <= code <= gpu]
        assert gpu in older or (older and not is_jetson) or min(ptx) <= gpu, gpu


def test_the_package_imports_only_what_the_hub_allows():
    allowed = {*sys.stdlib_module_names, "torch", "einops", "cutlass"}
    for name, contents in Manifest().package_files().items():
        for node in ast.walk(ast.parse(contents, name, feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                assert {alias.name.split(".")[0] for alias in node.names} <= allowed, name
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                assert node.module.split(".")[0] in allowed, name


def test_the_extension_exports_nothing_that_another_version_could_bind_to():
    need_programs("nm")
    [extension] = find_variant(BACKEND).glob("*.so")
    assert exported_symbols(extension) == {"PyInit_" + extension.name.removesuffix(".abi3.so")}
