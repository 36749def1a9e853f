"""Installs programs from conda-forge into .toolchains/, once each."""

import platform
import shutil
import sys
from pathlib import Path

from .files import fingerprint
from .manifest import ROOT, ToolError
from .toolchain import run

PLATFORM = "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"
# Binaries from this compiler need no newer glibc or libstdc++ than manylinux_2_28 allows.
MANYLINUX = [f"gxx_impl_{PLATFORM}=13", f"sysroot_{PLATFORM}=2.28"]
NIX_LINTERS = ["actionlint", "deadnix", "statix"]


def install(packages: list[str]) -> Path:
    """Returns the prefix that holds them."""
    prefix = ROOT / ".toolchains" / fingerprint(packages)
    if not (prefix / "ready").exists():
        if shutil.which("micromamba") is None:
            raise ToolError(f"micromamba is needed to install {' '.join(packages)}")
        print("micromamba create", *packages, file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        channel = ["--override-channels", "--channel", "conda-forge"]
        run(["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel, *packages])
        (prefix / "ready").touch()
    return prefix


def manylinux_compiler() -> Path:
    prefix = install(MANYLINUX)
    # conda's own specs would write this folder's path into every binary as its RPATH.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.unlink()
    return prefix / "bin" / f"{platform.machine()}-conda-linux-gnu-g++"
