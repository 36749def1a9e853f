"""Evaluates every target of the flake, and records the result in tools/nix/evaluated.json.

Nix fetches the locked inputs, unless --builder and --nixpkgs are given. Then the builder's own code
runs without a network, on stand-ins for the packages.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from .files import fingerprint, write_file
from .manifest import ROOT, Manifest, ToolError, read_toml, run_tool
from .toolchain import run

NIX = ["nix", "--extra-experimental-features", "nix-command flakes"]
EXPRESSIONS = ROOT / "tools" / "nix"
RECORD = EXPRESSIONS / "evaluated.json"

# Evaluation only passes these on. Of `src` it needs that git tracks each file, which a test checks.
PASSED_ON = {"cuda-capabilities", "cuda-flags", "cxx-flags", "hub", "include", "pyext", "src"}


def _deciding(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _deciding(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if key not in PASSED_ON
    }


def inputs(root: Path = ROOT) -> dict[str, Any]:
    """All that decides which targets there are, and whether they evaluate."""
    return {
        "build.toml": _deciding(read_toml(root / "build.toml")),
        **{name: fingerprint((root / name).read_bytes()) for name in ("flake.lock", "flake.nix")},
    }


def _evaluate(flake: str, *options: str) -> dict[str, Any]:
    command = [*NIX, "eval", "--impure", "--json", *options]
    command += ["--expr", f"import ./targets.nix ({flake})"]
    done = subprocess.run(command, cwd=EXPRESSIONS, capture_output=True, text=True)
    if done.returncode != 0:
        lines = done.stderr.splitlines()
        traces = [line for line in lines if line.startswith("trace: ")]
        target = traces[-1].removeprefix("trace: ") if traces else "the flake"
        reasons = [line for line in lines if line not in traces]
        raise ToolError("\n".join([f"{target} does not evaluate:", *reasons]))
    result: dict[str, Any] = json.loads(done.stdout)
    return result


def _export_locked_builder(clone: Path, folder: Path) -> None:
    locked = json.loads((ROOT / "flake.lock").read_text())["nodes"]["kernel-builder"]["locked"]
    archive = folder.with_suffix(".tar")
    folder.mkdir()
    run(["git", "-C", clone, "archive", "--output", archive, locked["rev"]])
    run(["tar", "--extract", "--file", archive, "--directory", folder])
    found = run([*NIX, "hash", "path", folder]).split()[-1]
    if found != locked["narHash"]:
        raise ToolError(f"flake.lock gives the builder the hash {locked['narHash']}, not {found}")


def _copy_tracked_files(folder: Path) -> None:
    for name in run(["git", "ls-files", "-z"], ROOT).split("\0"):
        if (ROOT / name).is_file():
            write_file(folder / name, (ROOT / name).read_bytes())


def evaluate_offline(builder: Path, nixpkgs: Path) -> dict[str, Any]:
    if not (nixpkgs / "lib" / "default.nix").is_file():
        raise ToolError(f"{nixpkgs} does not hold nixpkgs' lib folder")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        _export_locked_builder(builder, scratch / "builder")
        _copy_tracked_files(scratch / "project")
        (scratch / "nixpkgs").symlink_to(nixpkgs.resolve())
        # Nothing is written to a store, so this needs no daemon and no root.
        options = ["--offline", "--store", "dummy://", "--read-only", "-I", str(scratch)]
        return _evaluate("import ./offline.nix", *options)


def evaluate_online() -> dict[str, Any]:
    # CI services check out one commit only.
    return _evaluate(f'builtins.getFlake "git+{ROOT.as_uri()}?shallow=1"')


def check(evaluated: dict[str, Any]) -> None:
    """Refuses what evaluates, but would not build or not load."""
    general = Manifest().general
    if evaluated["editions"] != [general["edition"]]:
        raise ToolError(
            f"build.toml has edition {general['edition']}, "
            f"and the locked builder reads {evaluated['editions']}"
        )
    for system, targets in evaluated["targets"].items():
        for backend in general["backends"]:
            if f"backendBundle.{backend}" not in targets:
                raise ToolError(f"build.toml leaves {system} no {backend} variant")
            if f"redistributable.torch-{backend}" in targets:
                raise ToolError(f"no [kernel.*] section is for {backend}, so nothing is compiled")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.flake", description=__doc__)
    parser.add_argument("--builder", type=Path, help="a git clone of huggingface/kernels")
    parser.add_argument("--nixpkgs", type=Path, help="a folder that holds nixpkgs' lib")
    args = parser.parse_args()
    if (args.builder is None) != (args.nixpkgs is None):
        parser.error("--builder and --nixpkgs go together")
    if shutil.which("nix") is None:
        raise ToolError("nix is not installed")

    evaluated = evaluate_offline(args.builder, args.nixpkgs) if args.builder else evaluate_online()
    check(evaluated)
    record = {"inputs": inputs(), "targets": evaluated["targets"]}
    write_file(RECORD, json.dumps(record, indent=2, sort_keys=True).encode() + b"\n")
    for system, targets in evaluated["targets"].items():
        print(f"{system}: {len(targets)} targets evaluate")


if __name__ == "__main__":
    run_tool(main)
