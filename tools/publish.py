"""Uploads built variants to a kernel repository on the Hugging Face Hub.

The card goes to the main branch, and the variants to the branch of their version. A variant that
is there already is replaced, and the others stay.
"""

import argparse
import json
import re
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import validate_repo_id

from .files import write_folder
from .manifest import ROOT, ToolError, run_tool
from .repository import RELEASED_VARIANTS, read_variants, repository_files


def card(repo_id: str, version: int) -> bytes:
    """CARD.md, filled in as kernel-builder fills it."""
    values = {"repo_id": repo_id, "version": str(version)}
    template = (ROOT / "CARD.md").read_text(encoding="utf-8")
    return re.sub(r"\{\{ (\w+) \}\}", lambda field: values[field[1]], template).encode()


def upload(repo_id: str, branch: str, files: dict[str, bytes], private: bool) -> None:
    api = HfApi()

    def commit(revision: str, added: dict[str, bytes], deleted: list[str]) -> None:
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in deleted),
            *(CommitOperationAdd(name, contents) for name, contents in added.items()),
        ]
        api.create_commit(
            repo_id, operations, commit_message="Upload", repo_type="kernel", revision=revision
        )

    api.create_repo(repo_id, repo_type="kernel", private=private or None, exist_ok=True)
    api.create_branch(repo_id, branch=branch, repo_type="kernel", exist_ok=True)
    variants = tuple(n.removesuffix("metadata.json") for n in files if n.endswith("/metadata.json"))
    tree = api.list_repo_tree(repo_id, recursive=True, repo_type="kernel", revision=branch)
    present = [entry.path for entry in tree if isinstance(entry, RepoFile)]
    # The Hub keeps a .gitattributes of its own.
    added = {name: contents for name, contents in files.items() if name != ".gitattributes"}
    commit(branch, added, [n for n in present if n.startswith(variants) and n not in files])
    commit("main", {"README.md": files["README.md"]}, [])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.publish", description=__doc__)
    parser.add_argument("repo_id", metavar="OWNER/NAME")
    parser.add_argument(
        "--build", type=Path, default=RELEASED_VARIANTS, help="default: %(default)s"
    )
    parser.add_argument("--private", action="store_true", help="if the repository is new")
    parser.add_argument("--to", type=Path, metavar="FOLDER", help="write there and upload nothing")
    args = parser.parse_args()
    try:
        validate_repo_id(args.repo_id)
    except ValueError as error:
        raise ToolError(error) from None
    if "/" not in args.repo_id:
        raise ToolError(f"{args.repo_id} names no owner: write OWNER/{args.repo_id}")

    variants = read_variants(args.build)
    versions = {json.loads(files["metadata.json"])["version"] for files in variants.values()}
    if len(versions) > 1:
        raise ToolError(f"{args.build} mixes the versions {sorted(versions)}")
    version = versions.pop()
    files = {**repository_files(variants), "README.md": card(args.repo_id, version)}

    if args.to:
        if args.to.is_file() or any(args.to.glob("*")):
            raise ToolError(f"{args.to} is not an empty folder")
        write_folder(args.to, files)
        print(f"{args.to} holds {', '.join(variants)}")
        return
    try:
        upload(args.repo_id, f"v{version}", files, args.private)
    except HfHubHTTPError as error:
        hint = "It takes `hf auth login`, and an account that the Hub lets publish kernels."
        denied = error.response.status_code in (401, 403)
        raise ToolError(f"{error}\n{hint}" if denied else error) from None
    print(f"{args.repo_id}, branch v{version}, holds {', '.join(variants)}")


if __name__ == "__main__":
    run_tool(main)
