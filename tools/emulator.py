"""Builds a CPU variant in which some families run their CUDA kernels, on tests/emulator/."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .build import CORES, locked
from .families import family_of, sources_by_family
from .files import write_folder
from .manifest import ROOT, Manifest, ToolError, run_tool
from .objects import Unit
from .toolchain import find_cuda, find_toolchain
from .variant import Variant

BUILD = ROOT / ".cache" / "emulated"
FOLDER = Path("tests/emulator")
# Their kernels use clusters, CUB or PTX of their own.
NOT_EMULATED = {"gemm", "moe", "quantize", "sampling"}
SHARED_SOURCES = ["gemm-kernels/device/copy.cu", "gemm-kernels/device/tensor_map.cpp"]


def emulated_families() -> list[str]:
    return sorted(sources_by_family().keys() - NOT_EMULATED)


def emulated_variant(families: Sequence[str]) -> Variant:
    if unknown := set(families) - set(emulated_families()):
        raise ToolError(f"{min(unknown)!r} is not among {', '.join(emulated_families())}")
    if (cuda := find_cuda()) is None:
        raise ToolError("the emulator needs CUDA's headers: put nvcc on PATH, or set CUDA_HOME")
    variant = Variant(Manifest(), find_toolchain("cpu"))
    common = [
        variant.toolchain.cxx,
        "-std=c++20",
        "-fPIC",
        "-fvisibility=hidden",
        "-w",
        "-Wno-psabi",
    ]
    common += ["-fno-gnu-unique", "-fno-strict-aliasing", "-ffp-contract=off", "-DGK_API="]
    common += [f"-I{folder}" for folder in (FOLDER, "gemm-kernels", "gemm-kernels/include")]
    common += ["-isystem", str(cuda.home / "include")]
    kernel = ["-O1", "-fsanitize=alignment,bounds", "-include", f"{FOLDER}/language.h", "-xc++"]

    def unit(source: str, host: str) -> Unit:
        flags = kernel if source.endswith(".cu") else [host]
        return Unit(source, common + flags, variant.toolchain.banner + cuda.banner)

    own = [name for family in families for name in sources_by_family()[family]]
    machine = sorted(str(path.relative_to(ROOT)) for path in (ROOT / FOLDER).glob("*.cpp"))
    variant.core = [each for each in variant.core if family_of(each.source) not in families]
    variant.core += [unit(name, "-O0") for name in own if name.endswith((".cu", ".cpp"))]
    variant.core += [unit(name, "-O3") for name in machine + SHARED_SOURCES]
    return variant


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.emulator", description=__doc__)
    parser.add_argument("families", nargs="*", help="default: all that can be emulated")
    parser.add_argument("--jobs", type=int, default=CORES, help="compilers at a time")
    args = parser.parse_args()
    families = args.families or emulated_families()
    variant = emulated_variant(families)
    with locked(variant):
        variant.compile(args.jobs)
        write_folder(BUILD / variant.name, variant.hub_files())
    (BUILD / "families.txt").write_text(" ".join(families))


if __name__ == "__main__":
    run_tool(main)
