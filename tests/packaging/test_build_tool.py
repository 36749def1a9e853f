"""tools/build.py, on a small project of its own."""

import json
import re

import pytest

from tools.capabilities import VARIABLE, capabilities_for
from tools.environment import matching_toolkit
from tools.files import read_folder, write_file
from tools.manifest import ROOT, Manifest, ToolError

from .support import copy_files, need_programs, tool

SOURCES = {
    "gemm-kernels/include/gemm_kernels.h": "#define ANSWER 42\n",
    "gemm-kernels/a.cpp": '#include "include/gemm_kernels.h"\nint a() { return ANSWER; }\n',
    "gemm-kernels/b.cpp": "int b() { return 1; }\n",
    "torch-ext/binding.cpp": '#include "registration.h"\nREGISTER_EXTENSION(TORCH_EXTENSION_NAME)',
}
MANIFEST = f"""
[general]
name = "gemm-kernels"
version = 1
license = "Apache-2.0"
python-depends = []
cuda.minver = "12.8"

[torch]
pyext = ["py"]
include = ["gemm-kernels"]
stable-abi = {{ cpu = "2.11", cuda = "2.11" }}
src = {json.dumps(list(SOURCES))}

[kernel.hopper]
backend = "cuda"
cuda-capabilities = ["9.0a"]
src = ["gemm-kernels/kernel.cu"]
"""
SPILLING_KERNEL = """
__global__ void __launch_bounds__(1024, 2) crowded(volatile float* p) {
  float v[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) v[i] = p[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) p[i] = v[63 - i];
}
"""
# A call between wgmma and its wait leaves ptxas no choice.
SERIALISED_KERNEL = """
#include <cstdio>
__global__ void interrupted(float* p, unsigned long long a, unsigned long long b) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < 2; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 "
                 "{%0,%1,%2,%3}, %4, %5, 1, 1, 1;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b));
    printf("%f", d[0]);
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  *p = d[0] + d[1] + d[2] + d[3];
}
"""


class Project:
    def __init__(self, root):
        self.root = root
        tools = [path.relative_to(ROOT) for path in ROOT.glob("tools/*.py")]
        copy_files([*tools, "gemm-kernels/cmake/gemm_kernels-config.cmake"], root)
        package = {"torch-ext/gemm_kernels/__init__.py": "", "torch-ext/gemm_kernels/old.py": ""}
        for name, text in {**SOURCES, **package, "build.toml": MANIFEST}.items():
            self.write(name, text)

    def write(self, name, text):
        write_file(self.root / name, text.encode())

    def build(self, *options, backend="cpu", fails=False):
        return tool("build", "--backend", backend, *options, cwd=self.root, fails=fails)

    def recompiled(self):
        return set(re.findall(r" s  \S*/(\S+)", self.build()))


@pytest.fixture
def project(tmp_path):
    need_programs("g++")
    return Project(tmp_path / "a folder with spaces")


def test_only_what_changed_is_compiled_and_nothing_stale_stays(project):
    assert project.recompiled() == {"a.cpp", "b.cpp", "binding.cpp"}
    (project.root / "gemm-kernels/b.cpp").touch()
    assert project.recompiled() == set()

    project.write("gemm-kernels/include/gemm_kernels.h", "#define ANSWER 43\n")
    assert project.recompiled() == {"a.cpp", "binding.cpp"}

    [variant] = (project.root / "build").iterdir()
    old_id = json.loads((variant / "metadata.json").read_text())["id"]
    (project.root / "torch-ext/gemm_kernels/old.py").unlink()
    assert project.recompiled() == {"binding.cpp"}
    new_id = json.loads((variant / "metadata.json").read_text())["id"]
    assert new_id != old_id
    names = {"__init__.py", "_ops.py", "gemm_kernels/__init__.py", "metadata.json"}
    assert set(read_folder(variant)) == names | {f"{new_id}.abi3.so"}


def test_a_failed_build_says_why_and_leaves_the_last_good_one(project):
    project.build()
    good = read_folder(project.root / "build")
    project.write("gemm-kernels/b.cpp", "int b() { return undeclared; }\n")
    assert "undeclared" in project.build(fails=True)
    project.write("gemm-kernels/b.cpp", "int nowhere();\nint b() { return nowhere(); }\n")
    assert "nowhere" in project.build(fails=True)
    (project.root / "gemm-kernels/b.cpp").unlink()
    assert "lists gemm-kernels/b.cpp, which does not exist" in project.build(fails=True)
    assert read_folder(project.root / "build") == good


def test_strict_refuses_an_unlisted_header(project):
    project.write("gemm-kernels/extra.h", "")
    project.write("gemm-kernels/b.cpp", '#include "extra.h"\n')
    assert "warning: build.toml does not list gemm-kernels/extra.h" in project.build()
    assert "gemm-kernels/extra.h" in project.build("--strict", fails=True)


@pytest.mark.parametrize(
    ("kernel", "finding"),
    [(SPILLING_KERNEL, "bytes spill"), (SERIALISED_KERNEL, "serialized")],
    ids=["spill", "serialised"],
)
def test_strict_refuses_slow_code_also_from_the_cache(project, kernel, finding):
    need_programs("nvcc")
    project.write("gemm-kernels/kernel.cu", kernel)
    project.build(backend="cuda")
    assert finding in project.build("--strict", backend="cuda", fails=True)


def test_debug_reaches_the_cuda_sources(project):
    need_programs("nvcc")
    project.write("gemm-kernels/kernel.cu", "#ifdef GK_DEBUG\n#error debugging\n#endif\n")
    project.build("--strict", backend="cuda")
    assert "debugging" in project.build("--debug", backend="cuda", fails=True)


@pytest.mark.parametrize(
    ("torch_cuda", "nvcc", "installs"),
    [
        ("13.0", "release 13.0, V13.0.88", False),
        ("13.2", "release 13.0, V13.0.88", False),
        ("13.0", "release 13.1, V13.1.80", True),
        ("13.0", "release 12.8, V12.8.93", True),
        ("13.0", "", True),
        ("12.8", "", False),
    ],
)
def test_the_set_up_installs_an_nvcc_only_where_none_suits_torch(torch_cuda, nvcc, installs):
    toolkit = matching_toolkit(torch_cuda, nvcc)
    assert toolkit.endswith(f"=={torch_cuda}.*") if installs else toolkit is None


@pytest.mark.parametrize(
    ("release", "message"), [("12.5", "older than CUDA 12.6"), ("12.6", "asked to compile")]
)
def test_the_build_takes_an_older_nvcc_than_kernel_builder_does(project, release, message):
    nvcc = f"""#!/bin/sh
    case $1 in --version | --dryrun) echo "release {release}" ;; *) echo asked to compile; exit 1
    esac
    """
    project.write("cuda/bin/nvcc", nvcc)
    project.write("gemm-kernels/kernel.cu", "")
    (project.root / "cuda/bin/nvcc").chmod(0o755)
    env = {"CUDA_HOME": project.root / "cuda"}
    assert message in tool("build", "--backend", "cuda", cwd=project.root, env=env, fails=True)


def test_each_toolkit_builds_for_the_gpus_that_it_knows(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    portable, hopper, host = (section.capabilities for section in Manifest().sections("cuda"))
    assert capabilities_for(portable, (12, 6)) == ["8.0", "8.9", "9.0+PTX"]
    assert capabilities_for(portable, (12, 8)) == ["8.0", "8.9", "9.0+PTX", "10.0", "12.0"]

    monkeypatch.setenv(VARIABLE, "8.6, 12.0+PTX")
    built = [capabilities_for(listed, (13, 0)) for listed in (portable, hopper, host)]
    assert built == [["8.6", "12.0+PTX"], ["9.0a"], []]
    for wrong in ("7.5", "sm_80", "9.0a"):
        monkeypatch.setenv(VARIABLE, wrong)
        with pytest.raises(ToolError, match=f"holds '{wrong}'"):
            capabilities_for(portable, (13, 0))
