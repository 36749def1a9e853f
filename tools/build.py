"""Builds the variants that build.toml describes into build/, as the Hub stores them."""

import argparse
import fcntl
import os
import re
import sys
from pathlib import Path

from .files import write_folder
from .manifest import Manifest, ToolError
from .toolchain import find_cuda, find_toolchain
from .variant import Variant


def available_backends() -> list[str]:
    return ["cpu", "cuda"] if find_cuda() else ["cpu"]


def default_jobs() -> int:
    return len(os.sched_getaffinity(0))


def build(manifest: Manifest, backend: str, out: Path, jobs: int, debug: bool = False) -> Variant:
    toolchain = find_toolchain(backend)
    oldest = manifest.general["cuda"]["minver"]
    if toolchain.cuda and toolchain.cuda.version < tuple(map(int, oldest.split("."))):
        raise ToolError(f"{toolchain.cuda.nvcc} is older than CUDA {oldest}: set CUDA_HOME")
    (manifest.root / ".cache").mkdir(exist_ok=True)
    with open(manifest.root / ".cache" / f"{backend}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        variant = Variant(manifest, toolchain, debug)
        variant.compile(jobs)
        write_folder(out / variant.name, variant.hub_files())
    return variant


def slow_code(log: str) -> list[str]:
    """The register spills and serialised wgmma instructions that ptxas -v reported."""
    found, function = [], ""
    for line in log.splitlines():
        if named := re.search(r"Function properties for (\S+)", line):
            function = named[1]
        elif re.search(r"\b[1-9]\d* bytes spill", line):
            found.append(f"{function}: {line.strip()}")
        elif re.search(r"wgmma.*serialized", line):
            found.append(line.strip())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.build", description=__doc__)
    parser.add_argument(
        "--backend", choices=["cpu", "cuda"], help="default: cpu, and cuda where nvcc is found"
    )
    parser.add_argument("--debug", action="store_true", help="define GK_DEBUG in CUDA sources")
    parser.add_argument("--jobs", type=int, default=default_jobs(), help="compilers at a time")
    parser.add_argument("--out", type=Path, default=Path("build"), help="default: build")
    parser.add_argument(
        "--strict", action="store_true", help="fail on register spills and serialised wgmma"
    )
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")

    for backend in [args.backend] if args.backend else available_backends():
        variant = build(Manifest(), backend, args.out, args.jobs, args.debug)
        print(f"built {args.out / variant.name}")
        slow = [
            f"{unit.source}: {finding}"
            for unit in variant.core
            for finding in slow_code(variant.objects.log(unit))
        ]
        if slow and args.strict:
            raise ToolError("ptxas made slow code:\n" + "\n".join(slow))
        for finding in slow:
            print(f"warning: {finding}")


if __name__ == "__main__":
    try:
        main()
    except ToolError as error:
        sys.exit(f"error: {error}")
