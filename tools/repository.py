"""Lays built variants out as a kernel repository, for the Hub or for a model's folder."""

import json
from pathlib import Path

from .families import PARTIAL
from .files import digests, read_folder
from .manifest import ROOT, ToolError

RELEASED_VARIANTS = Path("dist/release/build")


def read_variants(build: Path, chosen: list[str] | None = None) -> dict[str, dict[str, bytes]]:
    """Each variant's files, checked against its digest."""
    built = sorted(path.parent.name for path in build.glob("*/metadata.json"))
    if not built:
        raise ToolError(f"{build} holds no variant: run `make release`, or pass --build")
    if unknown := sorted(set(chosen or []) - set(built)):
        raise ToolError(f"{build} has no {', '.join(unknown)}; it holds {', '.join(built)}")
    variants = {name: read_folder(build / name) for name in chosen or built}
    for name, files in variants.items():
        if PARTIAL in files:
            raise ToolError(
                f"{build / name} is a partial build, without {files[PARTIAL].decode().strip()}: "
                "run `make release`, or `make build` without FAMILIES"
            )
        recorded = json.loads(files["metadata.json"]).get("digest", {}).get("files", {})
        found = digests({n: data for n, data in files.items() if not n.startswith("metadata.json")})
        if changed := sorted({n for n, _ in found.items() ^ recorded.items()}):
            raise ToolError(f"{build / name} differs from its digest in {', '.join(changed)}")
    return variants


def repository_files(variants: dict[str, dict[str, bytes]]) -> dict[str, bytes]:
    files = {
        f"build/{variant}/{name}": contents
        for variant, contents_by_name in variants.items()
        for name, contents in contents_by_name.items()
    }
    return files | {
        ".gitattributes": b"*.so filter=lfs diff=lfs merge=lfs -text\n",
        "LICENSE": (ROOT / "LICENSE").read_bytes(),
    }
