"""Writes the source lists of build.toml. A file's path tells how it is compiled."""

import argparse
import re
from pathlib import Path

from .manifest import ROOT, ToolError, run_tool

_SUFFIXES = (".h", ".cpp", ".cu", ".cuh")
# gemm-kernels/CMakeLists.txt has the same two patterns, and a test compares them.
HOPPER = "/hopper/"
HOST = r"^(abi|core|include)/|^ops/[^/]+/(api|cpu|plan)[/.]"
_LISTS = {"torch": "[torch]", "cuda": "[kernel.cuda]", "hopper": "[kernel.hopper]"}


def source_files(root: Path = ROOT) -> list[str]:
    folders = (root / "gemm-kernels", root / "torch-ext")
    paths = (path for folder in folders for path in folder.rglob("*") if path.suffix in _SUFFIXES)
    return sorted(path.relative_to(root).as_posix() for path in paths)


def includes(name: str, root: Path = ROOT) -> list[str]:
    """The project's files that this one includes."""
    found = re.findall(r'^#include "(.+)"', (root / name).read_text(), re.M)
    folders = (str(Path(name).parent), "gemm-kernels", "gemm-kernels/include", "torch-ext")
    places = ([f"{folder}/{each}" for folder in folders] for each in found)
    return [
        existing[0]
        for options in places
        if (existing := [option for option in options if (root / option).is_file()])
    ]


def source_lists(root: Path = ROOT) -> dict[str, list[str]]:
    """Both variants compile [torch], so it also holds each header that host code includes."""
    names = source_files(root)
    waiting = [
        name
        for name in names
        if name.startswith("torch-ext/") or re.search(HOST, name.removeprefix("gemm-kernels/"))
    ]
    host = set()
    while waiting:
        if (name := waiting.pop()) not in host:
            host.add(name)
            waiting += includes(name, root)
    rest = [name for name in names if name not in host]
    return {
        "torch": sorted(host),
        "cuda": [name for name in rest if HOPPER not in name],
        "hopper": [name for name in rest if HOPPER in name],
    }


def with_source_lists(text: str, root: Path = ROOT) -> str:
    for section, names in source_lists(root).items():
        lines = "".join(f'    "{name}",\n' for name in names)
        pattern = rf"(^{re.escape(_LISTS[section])}\n.*?^src = \[\n).*?^\]"
        text, count = re.subn(pattern, rf"\g<1>{lines}]", text, count=1, flags=re.M | re.S)
        if not count:
            raise ToolError(f"build.toml has no list of sources under {_LISTS[section]}")
    return text


def main() -> None:
    argparse.ArgumentParser(prog="python -m tools.sources", description=__doc__).parse_args()
    path = ROOT / "build.toml"
    path.write_text(with_source_lists(path.read_text()))


if __name__ == "__main__":
    run_tool(main)
