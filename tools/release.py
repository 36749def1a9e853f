"""Builds what may be handed to others into dist/release/: variants, C libraries and the wheel.

The compiler is conda-forge's, so that the binaries run on any Linux with glibc 2.28.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from kernel_abi_check import ObjectFile

from .conda import manylinux_compiler
from .manifest import ROOT, ToolError, run_tool
from .toolchain import run
from .wheel import MANYLINUX

RELEASE = ROOT / "dist" / "release"
NEWEST = {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)}


def abi_violations(binary: Path) -> list[str]:
    file = ObjectFile(binary)
    found = [str(one) for one in (*file.check_manylinux(MANYLINUX), *file.check_python_abi("3.9"))]
    # kernel-abi-check 0.14 lets libstdc++'s versions through.
    for line in run(["nm", "--dynamic", "--undefined-only", binary]).splitlines():
        symbol = re.search(r"\S+@(GLIBCXX|CXXABI)_([\d.]+)$", line)
        if symbol and tuple(map(int, symbol[2].split("."))) > NEWEST[symbol[1]]:
            found.append(symbol[0])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.release", description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "cuda"], help="as for tools.build")
    parser.add_argument("--jobs", help="as for tools.build")
    args = parser.parse_args()
    compiler = str(manylinux_compiler())
    environment = {**os.environ, "CXX": compiler, "CUDAHOSTCXX": compiler}
    options = ["--out", str(RELEASE / "build"), "--c-out", str(RELEASE / "c")]
    if args.backend:
        environment["GEMM_KERNELS_BACKEND"] = args.backend
        options += ["--backend", args.backend]
    if args.jobs:
        options += ["--jobs", args.jobs]

    def python(module: str, *arguments: str) -> None:
        command = [sys.executable, "-m", module, *arguments]
        if subprocess.run(command, cwd=ROOT, env=environment).returncode != 0:
            raise ToolError(f"python -m {module} failed")

    shutil.rmtree(RELEASE, ignore_errors=True)
    python("tools.build", *options)
    for binary in sorted(RELEASE.rglob("*.so")):
        if violations := abi_violations(binary):
            shutil.rmtree(RELEASE)
            raise ToolError(f"{binary.name} is not {MANYLINUX} and abi3:\n" + "\n".join(violations))
    environment["GEMM_KERNELS_PLATFORM"] = MANYLINUX
    python("build", "--wheel", "--no-isolation", "--skip-dependency-check", "-o", str(RELEASE))


if __name__ == "__main__":
    run_tool(main)
