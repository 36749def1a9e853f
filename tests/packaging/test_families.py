"""Builds that hold only some families, and the settings of `make` that ask for them."""

import sys

import pytest

from tools.families import left_out_by
from tools.files import write_folder
from tools.manifest import ROOT, ToolError

from .c_library import check_linkage
from .support import MAIN_JOB, copy_built_project, copy_files, need_loader, need_programs, run, tool

CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}


def make(*arguments, cwd=ROOT, env=None, fails=False):
    need_programs("make")
    # An outer make would pass its own settings on.
    env = {"MAKEFLAGS": None, "BACKEND": None, "DEBUG": None, "ARGS": None, **(env or {})}
    return run("make", f"PYTHON={sys.executable}", *arguments, cwd=cwd, env=env, fails=fails)


@pytest.fixture(scope="module")
def after_demo(made_once):
    """A project in which only `make demo` has run."""

    def demo(project):
        need_loader()
        copy_files(["Makefile", "examples/demo.py"], copy_built_project(project))
        assert "Relative error" in make("demo", cwd=project, env=CPU_ONLY)

    return made_once("after-demo", demo)


def test_a_family_brings_those_that_it_includes(tmp_path):
    sources = {
        "a/a.h": "",
        "b/b.h": "",
        "b/b.cu": '#include "ops/a/a.h"\n',
        "c/c.cpp": '#include "ops/b/b.h"\n',
        "d/d.cpp": "",
    }
    write_folder(tmp_path / "gemm-kernels/ops", {n: text.encode() for n, text in sources.items()})
    assert left_out_by(["a"], tmp_path) == ["b", "c", "d"]
    assert left_out_by(["c"], tmp_path) == ["d"]
    assert left_out_by(["d", "c"], tmp_path) == []
    with pytest.raises(ToolError, match="no family 'e'; choose among a, b, c, d"):
        left_out_by(["a", "e"], tmp_path)


def test_an_operation_that_was_left_out_names_its_family(after_demo):
    script = f"""{MAIN_JOB}
from tools.load import load_package
gk = load_package()
main_job(gk, "cpu")
gk.route(torch.ones(2, 4), 1)
"""
    output = run(sys.executable, "-c", script, cwd=after_demo, env=CPU_ONLY, fails=True)
    assert "UnsupportedError: route belongs to the family moe" in output
    assert "run `make build`" in output
    check_linkage(after_demo / "dist/c/cpu")


def test_a_partial_build_is_not_handed_on(after_demo, tmp_path):
    need_loader()
    for name, *arguments in ("vendor", tmp_path), ("publish", "a/b", "--to", tmp_path):
        output = tool(name, *arguments, "--build", after_demo / "build", fails=True)
        assert "is a partial build, without" in output and "moe" in output
    assert not any(tmp_path.iterdir())
    assert "leave FAMILIES out" in make("--dry-run", "release", "FAMILIES=gemm", fails=True)


def test_make_passes_its_settings_on():
    assert '--families "a b"' in make("--dry-run", "build", "FAMILIES=a b")
    assert "--families" not in make("--dry-run", "build", env={"FAMILIES": "a"})

    show = ["--eval", 'show: ; @echo "<$$GEMM_KERNELS_CAPABILITIES>"', "show"]
    env = {"GEMM_KERNELS_CAPABILITIES": "8.9"}
    assert "<8.9>" in make(*show, env=env)
    assert "<8.0 9.0>" in make(*show, "CAPABILITIES=8.0 9.0", env=env)
