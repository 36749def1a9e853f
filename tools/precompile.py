"""Compiles the CUDA core into the cache of objects. It needs no torch, so no set-up either."""

import argparse

from .build import CORES, locked
from .manifest import Manifest, run_tool
from .toolchain import find_toolchain
from .variant import Variant


def main() -> None:
    argparse.ArgumentParser(prog="python -m tools.precompile", description=__doc__).parse_args()
    variant = Variant(Manifest(), find_toolchain("cuda"))
    with locked(variant):
        variant.objects.update(variant.core, CORES)


if __name__ == "__main__":
    run_tool(main)
