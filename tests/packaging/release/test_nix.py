"""The flake's lint, lock and test runner. The GitHub workflow runs the real build."""

import json
import re
import sys

import pytest

from tools import conda
from tools.load import find_variant
from tools.manifest import ROOT

from ..support import BACKEND, commit_all, copy_files, need_programs, run


@pytest.fixture
def flake(tmp_path):
    need_programs("nix", "git")
    return commit_all(copy_files(["flake.nix", "flake.lock", "build.toml"], tmp_path / "flake"))


def nix(flake, *arguments, fails=False):
    # The store is a private one, so that no daemon and no root are needed.
    options = ["--extra-experimental-features", "nix-command flakes", "--offline"]
    options += ["--store", flake.parent / "store", "--option", "flake-registry", ""]
    env = {"XDG_CACHE_HOME": flake.parent / "cache"}
    return run("nix", *options, *arguments, cwd=flake, env=env, fails=fails)


def test_the_flake_and_the_workflow_pass_their_linters():
    need_programs("micromamba")
    programs = conda.install(conda.NIX_LINTERS) / "bin"
    for path in [ROOT / "flake.nix", *ROOT.glob("tools/nix/*.nix")]:
        run(programs / "statix", "check", path)
        run(programs / "deadnix", "--fail", path)
    run(programs / "actionlint", *ROOT.glob(".github/workflows/*.yml"))


def test_nix_finds_the_lock_complete(flake):
    described = nix(flake, "flake", "metadata", "--no-update-lock-file")
    pinned = re.search(r'"(github:huggingface/kernels/\w{40})"', (flake / "flake.nix").read_text())
    assert pinned[1] in described


def test_the_lock_pins_every_input_to_a_commit_and_a_hash():
    nodes = json.loads((ROOT / "flake.lock").read_text())["nodes"]
    edges = [edge for node in nodes.values() for edge in node.get("inputs", {}).values()]
    inputs = {edge for edge in edges if isinstance(edge, str)}  # a list follows another input
    assert inputs == set(nodes) - {"root"} >= {"kernel-builder", "nixpkgs"}
    for name in inputs:
        assert re.fullmatch(r"[0-9a-f]{40}", nodes[name]["locked"]["rev"])
        assert re.fullmatch(r"sha256-[\w+/]{43}=", nodes[name]["locked"]["narHash"])


def test_the_builders_test_runner_passes_with_only_what_it_copies(tmp_path):
    copy_files([path.relative_to(ROOT) for path in ROOT.glob("tests/**/*.py")], tmp_path)
    options = re.search(r"PYTEST_ADDOPTS='(.*)'", (ROOT / "docs/publishing.md").read_text())[1]
    variant = find_variant(BACKEND, ROOT / "dist/release/build")
    env = {"PYTHONPATH": variant, "PYTEST_ADDOPTS": options}
    command = [sys.executable, "-m", "pytest", "tests", "-m", "kernels_ci"]
    assert " passed" in run(*command, cwd=tmp_path, env=env)
