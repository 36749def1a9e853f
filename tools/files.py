"""Writes files and folders in one step, and only where they differ."""

import shutil
from collections.abc import Mapping
from pathlib import Path


def write_file(path: Path, contents: bytes) -> None:
    """Replaces the file, so that a process that has the old one mapped keeps running."""
    if path.is_file() and path.read_bytes() == contents:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".partial")
    draft.write_bytes(contents)
    draft.replace(path)


def read_folder(folder: Path) -> dict[str, bytes]:
    """Everything but Python's bytecode, by relative path."""
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {n.as_posix(): (folder / n).read_bytes() for n in names if "__pycache__" not in n.parts}


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Leaves `folder` with exactly these files."""
    if folder.exists():
        if read_folder(folder) == files:
            return
        shutil.rmtree(folder)
    for name, contents in files.items():
        write_file(folder / name, contents)
