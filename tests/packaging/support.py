"""What the packaging tests share. They use the product as a user does, from other processes."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from tools.manifest import ROOT, Manifest
from tools.toolchain import find_cuda
from tools.wheel import WHEEL_ONLY

BUILD = ROOT / "build"
BACKEND = "cuda" if torch.cuda.is_available() else "cpu"

# Defines main_job(package) in a child process.
MAIN_JOB = f"""
import torch

def main_job(gk, device={BACKEND!r}):
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, 384, dtype=torch.bfloat16, device=device) for rows in (5, 256))
    a, b = gk.quantize(x), gk.quantize(weight, block=(128, 128))
    real_a = a.data.double() * a.scale.double().repeat_interleave(128, 1)
    real_b = b.data.double() * b.scale.double().repeat_interleave(128, 1).repeat_interleave(128, 0)
    assert (real_b - weight).norm() < 0.04 * real_b.norm()
    want = real_a @ real_b.T
    for got in gk.gemm(a, b), gk.linear(x, b):
        assert (got - want).norm() < 2.5e-3 * want.norm()
"""


def need(present, what):
    """Skips where something is missing, except in CI, which must run everything."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_programs(*names):
    for name in names:
        need(find_cuda() if name == "nvcc" else shutil.which(name), name)


def need_modules(*names):
    for name in names:
        need(importlib.util.find_spec(name), f"the Python package {name}")


def need_loader():
    need_modules("kernels", "einops", *(["cutlass"] if BACKEND == "cuda" else []))


def run(*command, cwd=None, env=None, fails=False):
    """Returns all that the command printed. In `env`, None removes a variable."""
    merged = {**os.environ, "PYTHONPATH": None, **(env or {})}
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode != 0) == fails, f"exit status {done.returncode}:\n{done.stdout}"
    return done.stdout


def tool(name, *arguments, cwd=ROOT, env=None, fails=False):
    output = run(sys.executable, "-m", f"tools.{name}", *arguments, cwd=cwd, env=env, fails=fails)
    assert "Traceback" not in output, output
    return output


def copy_files(names, target):
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target / name)
    return target


def copy_listed_files(target):
    """The sources that Nix would copy, and the files that stand in for kernel-builder."""
    manifest = Manifest()
    package = [f"torch-ext/gemm_kernels/{name}" for name in manifest.package_files()]
    folders = ["tools", WHEEL_ONLY]
    tools = [path.relative_to(ROOT) for name in folders for path in (ROOT / name).glob("*.py")]
    others = ["LICENSE", "pyproject.toml", "gemm-kernels/cmake/gemm_kernels-config.cmake"]
    sources = ["build.toml", *manifest.files("cpu"), *manifest.files("cuda")]
    return copy_files([*sources, *package, *tools, *others], target)


def copy_built_project(target):
    """An object is reused only if all the files that it was compiled from are in the copy."""
    need_programs("g++")
    objects = Path(".cache", "objects")
    need((ROOT / objects).is_dir(), "the objects of `make build`")
    # A build that runs meanwhile renames its .d files.
    shutil.copytree(ROOT / objects, target / objects, ignore=shutil.ignore_patterns("*.d"))
    return copy_listed_files(target)


def commit_all(folder):
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init", "--quiet")
    run(*git, "add", "--all")
    run(*git, "-c", "commit.gpgsign=false", "commit", "--quiet", "--message", "Test")
    return folder


def clean_environment(folder):
    """A Python that has the wheel's dependencies, linked from here, and nothing else."""
    from packaging.requirements import Requirement

    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    wanted, seen = [("torch", ""), ("einops", "")], set()
    while wanted:
        name, extra = entry = wanted.pop()
        if entry in seen:
            continue
        seen.add(entry)
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).is_symlink():
                (packages / top).symlink_to(distribution.locate_file(top))
        for requirement in map(Requirement, distribution.requires or []):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                wanted += [(requirement.name, e) for e in ("", *requirement.extras)]
    return folder / "bin" / "python"


def pip_install(python, *arguments, env=None):
    pip = [sys.executable, "-m", "pip", "--python", python]
    return run(*pip, "install", "--no-cache-dir", *arguments, env=env)


def exported_symbols(binary):
    listing = run("nm", "--dynamic", "--defined-only", "--extern-only", binary)
    return {line.split()[-1] for line in listing.splitlines()}


def needed_libraries(binary):
    return set(re.findall(r"\(NEEDED\).*\[(.*?)\.so", run("readelf", "--dynamic", binary)))
