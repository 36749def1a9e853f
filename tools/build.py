"""Builds the variants that build.toml describes.

Writes each to build/<variant>/, as the Hub stores it, and its C library to dist/c/<backend>/.
"""

import argparse
import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .families import left_out_by
from .files import write_folder
from .manifest import Manifest, ToolError, run_tool
from .toolchain import default_backends, find_toolchain
from .variant import Variant

CORES = len(os.sched_getaffinity(0))


@contextmanager
def locked(variant: Variant) -> Iterator[None]:
    """Other builds of its back end wait until the block ends."""
    cache = variant.manifest.root / ".cache"
    cache.mkdir(exist_ok=True)
    with open(cache / f"{variant.backend}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def compiled(
    manifest: Manifest, backend: str, jobs: int, debug: bool = False, left_out: Sequence[str] = ()
) -> Iterator[Variant]:
    """A variant that is ready to link, and locked."""
    variant = Variant(manifest, find_toolchain(backend), debug, left_out)
    with locked(variant):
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


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=["cpu", "cuda"], help="default: cpu, and cuda where nvcc is found"
    )
    parser.add_argument(
        "--families",
        type=lambda text: text.replace(",", " ").split(),
        help='such as "quantize gemm": only these, and those that they include',
    )
    parser.add_argument("--debug", action="store_true", help="define GK_DEBUG in CUDA sources")
    parser.add_argument("--jobs", type=int, default=CORES, help="compilers at a time")
    parser.add_argument("--out", type=Path, default=Path("build"), help="default: build")
    parser.add_argument("--c-out", type=Path, default=Path("dist/c"), help="default: dist/c")
    parser.add_argument(
        "--strict", action="store_true", help="fail on spills, serialised wgmma, unlisted headers"
    )


def build(args: argparse.Namespace) -> None:
    if args.jobs < 1:
        raise ToolError("--jobs must be at least 1")
    left_out = left_out_by(args.families) if args.families else []
    without = f", without {', '.join(left_out)}" if left_out else ""

    for backend in [args.backend] if args.backend else default_backends():
        with compiled(Manifest(), backend, args.jobs, args.debug, left_out) as variant:
            # This link comes first since it fails on an undefined symbol, and the other cannot.
            write_folder(args.c_out / backend, variant.c_library_files())
            write_folder(args.out / variant.name, variant.hub_files())
        print(f"built {args.out / variant.name}{without}")
        found = findings(variant)
        if found and args.strict:
            raise ToolError("\n".join(found))
        for finding in found:
            print(f"warning: {finding}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.build", description=__doc__)
    add_options(parser)
    build(parser.parse_args())


if __name__ == "__main__":
    run_tool(main)
