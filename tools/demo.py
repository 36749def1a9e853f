"""Builds what examples/demo.py runs: its families, for the device that is present."""

import argparse
import os

import torch

from .build import add_options, build
from .capabilities import VARIABLE
from .families import PARTIAL
from .load import find_variant
from .manifest import run_tool
from .toolchain import find_cuda, run

FAMILIES = ["quantize", "gemm"]


def has_whole_build(backend: str) -> bool:
    try:
        return not (find_variant(backend) / PARTIAL).exists()
    except (FileNotFoundError, RuntimeError):
        return False


def present_capability() -> str:
    """Empty for a GPU that nvcc does not know, which then compiles the default build's PTX."""
    cuda = find_cuda()
    if cuda is None or not torch.cuda.is_available():
        return ""
    major, minor = torch.cuda.get_device_capability()
    known = f"sm_{major}{minor}" in run([cuda.nvcc, "--list-gpu-code"]).split()
    return f"{major}.{minor}" if known else ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.demo", description=__doc__)
    add_options(parser)
    args = parser.parse_args()
    args.backend = args.backend or ("cuda" if torch.cuda.is_available() else "cpu")
    # A whole build is brought up to date, since its owner would miss what the demo leaves out.
    if not has_whole_build(args.backend):
        args.families = args.families or FAMILIES
        os.environ[VARIABLE] = os.environ.get(VARIABLE) or present_capability()
    build(args)


if __name__ == "__main__":
    run_tool(main)
