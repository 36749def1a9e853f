"""The families of operations, gemm-kernels/ops/FAMILY/, and builds that hold only some of them."""

import re
from collections.abc import Iterable
from pathlib import Path

from . import templates
from .manifest import ROOT, ToolError
from .sources import includes, source_files

# A variant that lacks a family holds this file, by which publishing and vendoring know it.
PARTIAL = "left-out.txt"


def family_of(name: str) -> str | None:
    found = re.match(r"gemm-kernels/ops/([^/]+)/", name)
    return found[1] if found else None


def sources_by_family(root: Path = ROOT) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in source_files(root):
        if family := family_of(name):
            found.setdefault(family, []).append(name)
    return found


def left_out_by(chosen: Iterable[str], root: Path = ROOT) -> list[str]:
    """The families that are not chosen, and that no chosen one includes, directly or not."""
    rest, waiting = sources_by_family(root), list(chosen)
    if unknown := [family for family in waiting if family not in rest]:
        raise ToolError(f"there is no family {unknown[0]!r}; choose among {', '.join(rest)}")
    while waiting:
        for name in rest.pop(waiting.pop(), []):
            waiting += filter(None, map(family_of, includes(name, root)))
    return list(rest)


def refusing_entry_points(families: Iterable[str], root: Path = ROOT) -> bytes:
    """A source with those families' C functions, so that the binding and the package stay whole."""
    sources, lines = sources_by_family(root), [templates.REFUSING_ENTRY_POINTS]
    for family in families:
        text = "".join((root / name).read_text() for name in sources[family])
        operations = re.findall(r"^GK_DEFINE_ENTRY_POINTS\(\s*(\w+)", text, re.M)
        lines += [f"GK_LEFT_OUT({family}, {operation})\n" for operation in operations]
    return "".join(lines).encode()
