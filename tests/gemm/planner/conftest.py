"""Compiles the planners with the probes."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest

from .support import Planner

CORE = Path(__file__).parents[3] / "gemm-kernels"


@pytest.fixture(scope="session")
def planner(tmp_path_factory):
    library = tmp_path_factory.mktemp("planner") / "probe.so"
    sources = [*Path(__file__).parent.glob("*.cpp"), *(CORE / "ops/gemm/plan").glob("*.cpp")]
    sources.append(CORE / "ops/gemm/cuda/request.cpp")
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{CORE}", "-o", library]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources], check=True)
    return Planner(ctypes.CDLL(str(library)))
