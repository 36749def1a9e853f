"""Builds the variants that build.toml describes.

Writes each to build/<variant>/, as the Hub stores it, and its C library to dist/c/<backend>/.
"""

import argparse
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .files import write_folder
from .manifest import Manifest, ToolError, run_tool
from .toolchain import default_backends, find_toolchain
from .variant import Variant

CORES = len(os.sched_getaffinity(0))


@contextmanager
def compiled(manifest: Manifest, backend: str, jobs: int, debug: bool = False) -> Iterator[Variant]:
    """A variant that is ready to link. Other builds of its back end wait until the block ends."""
    toolchain = find_toolchain(backend)
    (manifest.root / ".cache").mkdir(exist_ok=True)
    with open(manifest.root / ".cache" / f"{backend}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        variant = Variant(manifest, toolchain, debug)
        variant.compile(jobs)
        yield variant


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


def findings(variant: Variant) -> list[str]:
    """What builds here, but would be slow or would not build under Nix."""
    listed = {*variant.manifest.files("cpu"), *variant.manifest.files("cuda")}
    found, included = [], set[str]()
    for unit in variant.core + variant.binding:
        found += [f"{unit.source}: {line}" for line in slow_code(variant.objects.log(unit))]
        included |= {
            name for name in variant.objects.inputs(unit) if not name.startswith(".cache/")
        }
    return found + [f"build.toml does not list {name}" for name in sorted(included - listed)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.build", description=__doc__)
    parser.add_argument(
        "--backend", choices=["cpu", "cuda"], help="default: cpu, and cuda where nvcc is found"
    )
    parser.add_argument("--debug", action="store_true", help="define GK_DEBUG in CUDA sources")
    parser.add_argument("--jobs", type=int, default=CORES, help="compilers at a time")
    parser.add_argument("--out", type=Path, default=Path("build"), help="default: build")
    parser.add_argument("--c-out", type=Path, default=Path("dist/c"), help="default: dist/c")
    parser.add_argument(
        "--strict", action="store_true", help="fail on spills, serialised wgmma, unlisted headers"
    )
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")

    for backend in [args.backend] if args.backend else default_backends():
        with compiled(Manifest(), backend, args.jobs, args.debug) as variant:
            # This link comes first since it fails on an undefined symbol, and the other cannot.
            write_folder(args.c_out / backend, variant.c_library_files())
            write_folder(args.out / variant.name, variant.hub_files())
        print(f"built {args.out / variant.name}")
        found = findings(variant)
        if found and args.strict:
            raise ToolError("\n".join(found))
        for finding in found:
            print(f"warning: {finding}")


if __name__ == "__main__":
    run_tool(main)
