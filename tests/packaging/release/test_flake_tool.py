"""tools/flake.py on a small fake builder, and on the real one where its sources are given."""

import json
import os
from pathlib import Path

import pytest

from tools.flake import NIX, RECORD
from tools.manifest import ROOT

from ..support import commit_all, copy_files, copy_listed_files, need_programs, run, tool

# Has kernel-builder's interface, and the faults that it can show.
FAKE_BUILDER = """
{
  outputs = _: {
    lib.genKernelFlakeOutputs = { path, self }:
      with builtins;
      let
        build = fromTOML (readFile (path + "/build.toml"));
        good = { drvPath = self.outPath; };
        oldCuda = build.general.cuda.minver == "12.6";
        hasCpu = any (kernel: kernel.backend == "cpu") (attrValues build.kernel);
        packages = {
          backendBundle.cpu = good;
          backendBundle.${if build.general.cuda.minver == "99.0" then null else "cuda"} = good;
          redistributable.${if hasCpu then "compiled-cpu" else "torch-cpu"} = good;
          ci-test.drvPath = if oldCuda then throw "nvidia-cutlass-dsl is marked as broken" else "";
          pkgs = throw "too large to evaluate";
          variants = [ ];
        };
      in
      {
        packages = { aarch64-linux = packages; x86_64-linux = packages; };
        devShells = { aarch64-linux.default = good; x86_64-linux.default = good; };
      };
  };
}
"""
FAULTS = [
    ('minver = "12.8"', 'minver = "12.6"', "nvidia-cutlass-dsl is marked as broken"),
    ('minver = "12.8"', 'minver = "99.0"', "no cuda variant"),
    ('backend = "cpu"', 'backend = "cuda"', "no [kernel.*] section is for cpu"),
    ("edition = 5", "edition = 6", "has edition 6"),
]
FAULTS_ONLY_THE_REAL_BUILDER_SEES = [
    ('"einops"', '"no-such-package"', "Unknown Python dependency"),
    ('depends = ["torch"]', 'depends = ["no-such-library"]', "Unknown dependency"),
    ("abi/entry.h", "abi/missing.h", "missing.h"),
]


class Project:
    def __init__(self, root: Path) -> None:
        self.root, self.options = copy_listed_files(root), list[str]()
        expressions = [path.relative_to(ROOT) for path in ROOT.glob("tools/nix/*.nix")]
        copy_files(["flake.nix", "flake.lock", *expressions], root)
        self.record = root / RECORD.relative_to(ROOT)
        # The store is a private one, so that no daemon and no root are needed.
        self.env = {
            "NIX_CONFIG": f"store = {root.parent / 'store'}\nflake-registry =\nsubstituters =",
            "XDG_CACHE_HOME": root.parent / "cache",
        }

    def replace(self, name: str, old: str, new: str) -> None:
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def evaluate(self, fails: bool = False) -> str:
        output = tool("flake", *self.options, cwd=self.root, env=self.env, fails=fails)
        assert self.record.exists() != fails
        return output


@pytest.fixture
def project(tmp_path):
    need_programs("nix", "git")
    return Project(tmp_path / "project")


@pytest.fixture
def on_fake_builder(project, tmp_path):
    config = tmp_path / "builder/crate/src/config/mod.rs"
    config.parent.mkdir(parents=True)
    config.write_text("const CURRENT_EDITION: usize = 5;")
    (tmp_path / "builder/flake.nix").write_text(FAKE_BUILDER)
    lock = project.root / "flake.lock"
    rev = json.loads(lock.read_text())["nodes"]["kernel-builder"]["locked"]["rev"]
    project.replace("flake.nix", f"github:huggingface/kernels/{rev}", f"path:{tmp_path}/builder")
    lock.unlink()
    run(*NIX, "flake", "lock", cwd=project.root, env=project.env)
    commit_all(project.root)
    return project


@pytest.fixture
def on_real_builder(project):
    for option in ("builder", "nixpkgs"):
        folder = os.environ.get(f"GEMM_KERNELS_{option.upper()}")
        if not folder:
            pytest.skip("needs GEMM_KERNELS_BUILDER and GEMM_KERNELS_NIXPKGS")
        project.options += [f"--{option}", str(Path(folder).resolve())]
    commit_all(project.root)
    return project


def test_it_records_the_packages(on_fake_builder):
    on_fake_builder.evaluate()
    targets = ["backendBundle.cpu", "backendBundle.cuda", "ci-test", "redistributable.compiled-cpu"]
    recorded = json.loads(on_fake_builder.record.read_text())["targets"]
    assert recorded == {"aarch64-linux": targets, "x86_64-linux": targets}


@pytest.mark.parametrize(("old", "new", "message"), FAULTS)
def test_a_fault_is_named_and_nothing_is_recorded(on_fake_builder, old, new, message):
    on_fake_builder.replace("build.toml", old, new)
    assert message in on_fake_builder.evaluate(fails=True)


def test_the_real_builder_gives_the_record(on_real_builder):
    on_real_builder.evaluate()
    assert on_real_builder.record.read_text() == RECORD.read_text()


@pytest.mark.parametrize(("old", "new", "message"), FAULTS + FAULTS_ONLY_THE_REAL_BUILDER_SEES)
def test_the_real_builder_shows_each_fault(on_real_builder, old, new, message):
    on_real_builder.replace("build.toml", old, new)
    assert message in on_real_builder.evaluate(fails=True)


def test_a_wrong_hash_of_the_builder_is_refused(on_real_builder):
    on_real_builder.replace("flake.lock", '"sha256-', '"sha256-0')
    assert "gives the builder the hash" in on_real_builder.evaluate(fails=True)
