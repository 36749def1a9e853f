"""The flake, its workflow and its manual, against what `python -m tools.flake` last evaluated."""

import itertools
import json
import re

import pytest

from tools import flake
from tools.manifest import ROOT, Manifest

from .support import copy_files, need, need_modules, need_programs, run

RECORD = json.loads(flake.RECORD.read_text())
SYSTEM = "x86_64-linux"
TARGETS = set(RECORD["targets"][SYSTEM])


def targets_named_in(text: str) -> set[str]:
    return set(re.findall(r"\.#([^\s`'\"]+)", text))


def targets_of_the_workflows() -> set[str]:
    """With each job's matrix expanded."""
    need_modules("yaml")
    import yaml

    named = set()
    for path in ROOT.glob(".github/workflows/*"):
        for job in yaml.safe_load(path.read_text())["jobs"].values():
            matrix = job.get("strategy", {}).get("matrix", {})
            assert not {"include", "exclude"} & set(matrix), "this test cannot expand those"
            for values in itertools.product(*matrix.values()):
                script = "\n".join(step.get("run", "") for step in job["steps"])
                for key, value in zip(matrix, values, strict=True):
                    script = re.sub(rf"\$\{{\{{ *matrix\.{key} *\}}\}}", str(value), script)
                named |= targets_named_in(script)
    return named


def test_the_flake_has_been_evaluated_as_it_is_now():
    assert flake.inputs() == RECORD["inputs"], "run `python -m tools.flake`: see docs/publishing.md"


def test_the_workflows_build_every_variant_and_name_no_missing_target():
    variants = {target for target in TARGETS if target.startswith("redistributable.")}
    named = targets_of_the_workflows()
    assert named - TARGETS == set()
    assert variants - named == set()


def test_the_manual_names_no_missing_target():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    named = targets_named_in("\n".join(page.read_text() for page in pages))
    assert named and named - TARGETS == set()


def test_git_tracks_every_listed_file():
    need_programs("git")
    need((ROOT / ".git").exists(), "a clone")
    listed = {*Manifest().files("cpu"), *Manifest().files("cuda")}
    assert listed - set(run("git", "ls-files", cwd=ROOT).splitlines()) == set()


def test_no_section_is_empty():
    assert all(s.files for backend in ("cpu", "cuda") for s in Manifest().sections(backend))


@pytest.mark.parametrize(
    ("name", "old", "new", "decides"),
    [
        ("build.toml", 'minver = "12.8"', 'minver = "12.6"', True),
        ("build.toml", 'backend = "cpu"', 'backend = "cuda"', True),
        ("build.toml", '"einops"', '"numpy"', True),
        ("flake.nix", "inherit self;", "", True),
        ("flake.lock", '"narHash": "sha256-', '"narHash": "sha256-0', True),
        ("build.toml", "YOUR-NAME", "someone", False),
        ("build.toml", "src = [\n", 'src = [\n    "gemm-kernels/new.cpp",\n', False),
    ],
)
def test_only_a_change_that_can_matter_asks_for_a_new_evaluation(tmp_path, name, old, new, decides):
    copy_files(RECORD["inputs"], tmp_path)
    (tmp_path / name).write_text((ROOT / name).read_text().replace(old, new))
    assert (flake.inputs(tmp_path) != flake.inputs()) == decides
