"""Reads build.toml."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "gemm_kernels"


class ToolError(Exception):
    """A failure whose message tells the user all there is to know."""


def run_tool(main: Callable[[], None]) -> None:
    try:
        main()
    except ToolError as error:
        sys.exit(f"error: {error}")


@dataclass(frozen=True)
class Section:
    """Files that are compiled with the same flags."""

    files: list[str]
    includes: list[str]
    cxx_flags: list[str]
    cuda_flags: list[str]
    capabilities: list[str]


def read_toml(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))


def _backend(kernel: dict[str, Any]) -> str:
    """Edition 6 writes `language = "cpp-cuda"` for `backend = "cuda"`."""
    return str(kernel.get("backend") or kernel["language"].removeprefix("cpp-"))


class Manifest:
    """Paths are relative to `root`, as build.toml writes them."""

    def __init__(self, root: Path = ROOT) -> None:
        self.root = root
        self._table = read_toml(root / "build.toml")
        self.general: dict[str, Any] = self._table["general"]

    def sections(self, backend: str) -> list[Section]:
        kernels = [k for k in self._table["kernel"].values() if _backend(k) == backend]
        return [
            Section(
                files=table["src"],
                includes=table.get("include", []),
                cxx_flags=table.get("cxx-flags", []),
                cuda_flags=table.get("cuda-flags", []),
                capabilities=table.get("cuda-capabilities", []),
            )
            for table in [*kernels, self._table["torch"]]
        ]

    def files(self, backend: str) -> list[str]:
        return [name for section in self.sections(backend) for name in section.files]

    def stable_abi(self, backend: str) -> tuple[int, int]:
        major, minor = self._table["torch"]["stable-abi"][backend].split(".")
        return int(major), int(minor)

    def python_depends(self, backend: str) -> list[str]:
        specific = self.general.get(backend, {}).get("python-depends", [])
        return [*self.general["python-depends"], *specific]

    def package_files(self) -> dict[str, bytes]:
        """The Python package's contents, by path within it."""
        folder = self.root / "torch-ext" / PACKAGE
        suffixes = self._table["torch"]["pyext"]
        paths = sorted(path for suffix in suffixes for path in folder.rglob(f"*.{suffix}"))
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
