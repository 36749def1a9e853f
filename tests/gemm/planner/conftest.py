"""Compiles the planners with the probes."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest

from .support import Planner

CORE = Path(__file__).parents[3] / "gemm-kernels"


def compile_probe(folder):
    sources = [*Path(__file__).parent.glob("*.cpp"), *(CORE / "ops/gemm/plan").glob("*.cpp")]
    sources.append(CORE / "ops/gemm/cuda/request.cpp")
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{CORE}", "-o", folder / "probe.so"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources], check=True)


@pytest.fixture(scope="session")
def planner(made_once):
    return Planner(ctypes.CDLL(str(made_once("planner", compile_probe) / "probe.so")))
