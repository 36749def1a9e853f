"""Reads, writes and hashes folders, which are passed around as bytes by relative path."""

import base64
import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    """As a variant's metadata.json records them."""
    return {
        name: base64.b64encode(hashlib.sha256(contents).digest()).decode()
        for name, contents in sorted(files.items())
    }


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
