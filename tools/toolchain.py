"""Finds the compilers, and torch's headers and libraries."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .manifest import ToolError

# The `minver` in build.toml is higher, and binds kernel-builder alone.
OLDEST_CUDA = (12, 6)


def run(command: Sequence[str | Path], cwd: Path | None = None) -> str:
    """Returns all that the command printed."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    except FileNotFoundError:
        raise ToolError(f"{words[0]} is not installed") from None
    if done.returncode != 0:
        raise ToolError(f"{shlex.join(words)}\n{done.stdout}")
    return done.stdout


@dataclass(frozen=True)
class Cuda:
    nvcc: str
    home: Path
    version: tuple[int, int]
    banner: str

    def library(self, pattern: str) -> Path:
        for folder in ("lib64", "lib", "lib/*-linux-gnu"):
            for path in sorted(self.home.glob(f"{folder}/{pattern}")):
                return path
        raise ToolError(f"the CUDA toolkit in {self.home} has no {pattern}")


def find_cuda() -> Cuda | None:
    """Looks in CUDA_HOME, then where the set-up installs nvcc, on PATH and in /usr/local."""
    if home := os.environ.get("CUDA_HOME"):
        nvcc = shutil.which(f"{home}/bin/nvcc")
        if nvcc is None:
            raise ToolError(f"CUDA_HOME is {home}, which has no bin/nvcc")
    else:
        places = [f"{sys.prefix}/cuda/nvidia/cu13/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
        nvcc = next(filter(None, map(shutil.which, places)), None)
    if nvcc is None:
        return None
    banner = run([nvcc, "--version"])
    release = re.search(r"release (\d+)\.(\d+)", banner)
    if release is None:
        raise ToolError(f"{nvcc} --version names no release:\n{banner}")
    # nvcc may be a wrapper script, so its own path says little.
    top = re.findall(r"^#\$ TOP=(.*)$", run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]), re.M)
    folder = Path(top[-1]) if top else Path(nvcc).resolve().parent.parent
    return Cuda(nvcc, folder.resolve(), (int(release[1]), int(release[2])), banner)


@dataclass(frozen=True)
class Toolchain:
    cxx: str
    cuda: Cuda | None  # None builds for the CPU
    banner: str

    @property
    def backend(self) -> str:
        return "cuda" if self.cuda else "cpu"


def default_backends() -> list[str]:
    return ["cpu", "cuda"] if find_cuda() else ["cpu"]


def find_toolchain(backend: str) -> Toolchain:
    cuda = find_cuda() if backend == "cuda" else None
    if backend == "cuda" and cuda is None:
        raise ToolError("the CUDA variant needs nvcc: put it on PATH, or set CUDA_HOME")
    if cuda and cuda.version < OLDEST_CUDA:
        oldest = ".".join(map(str, OLDEST_CUDA))
        raise ToolError(f"{cuda.nvcc} is older than CUDA {oldest}: set CUDA_HOME")
    cxx = (cuda and os.environ.get("CUDAHOSTCXX")) or os.environ.get("CXX", "g++")
    return Toolchain(cxx, cuda, run([cxx, "--version"]) + (cuda.banner if cuda else ""))


def find_torch() -> Path:
    """torch's folder, without the seconds that importing it takes."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ToolError("the build needs torch 2.11 or later, and this Python has none")
    return Path(spec.origin).parent
