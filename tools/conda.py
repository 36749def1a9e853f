"""Installs programs from conda-forge into .toolchains/, once each."""

import platform
import shutil
import sys
from pathlib import Path

from .files import fingerprint, write_file
from .manifest import ROOT, ToolError
from .toolchain import run

PLATFORM = "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"
COMPILER = [f"gxx_impl_{PLATFORM}=13", f"sysroot_{PLATFORM}=2.28"]
OLDEST_LIBSTDCXX = ["libstdcxx-ng=7.5"]  # GLIBCXX_3.4.24, the limit of manylinux_2_28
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
    """A g++ whose binaries need no newer glibc or libstdc++ than manylinux_2_28 allows."""
    prefix, oldest = install(COMPILER), install(OLDEST_LIBSTDCXX)
    [support] = prefix.glob("lib/gcc/*/*")
    # conda's specs would write this folder's path into every binary as its RPATH.
    (support / "specs").unlink(missing_ok=True)
    # As manylinux's own compilers do: link to the old library, and copy in only what it lacks.
    script = f'INPUT("{oldest}/lib/libstdc++.so.6" "{support}/libstdc++.a")\n'
    write_file(support / "libstdc++.so", script.encode())
    return prefix / "bin" / f"{platform.machine()}-conda-linux-gnu-g++"
