"""Copies built variants into a model repository, as MODEL/gemm-kernels/."""

import argparse
from pathlib import Path

from .files import read_folder, write_folder
from .manifest import ToolError, run_tool
from .repository import RELEASED_VARIANTS, read_variants, repository_files


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.vendor", description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL", help="the model's folder")
    parser.add_argument(
        "--build", type=Path, default=RELEASED_VARIANTS, help="default: %(default)s"
    )
    parser.add_argument("--variant", action="append", help="may be repeated; default: all")
    parser.add_argument("--replace", action="store_true", help="replace an earlier copy")
    args = parser.parse_args()
    if not args.model.is_dir():
        raise ToolError(f"{args.model} is not a folder")

    variants = read_variants(args.build, args.variant)
    files, target = repository_files(variants), args.model / "gemm-kernels"
    if target.is_symlink() or target.is_file():
        raise ToolError(f"{target} is not a plain folder; move it away")
    if (present := read_folder(target)) and present != files:
        # What vendoring never writes may be someone's work: a checkout of this project, say.
        if foreign := [n for n in present if n not in files and not n.startswith("build/")]:
            raise ToolError(f"{target} holds {foreign[0]}, so it is not a vendored copy")
        if not args.replace:
            raise ToolError(f"{target} holds another build; --replace deletes that one")
    write_folder(target, files)
    print(f"{target} holds {', '.join(variants)}")


if __name__ == "__main__":
    run_tool(main)
