"""Publishing, and loading through the real `kernels`, against a Hub on a loopback port."""

import importlib.metadata
import json
import re
import shutil
import sys

import pytest

from tools.files import read_folder
from tools.load import find_variant
from tools.manifest import ROOT

from .support import BACKEND, BUILD, MAIN_JOB, need_loader, run, tool

REPO = "someone/gemm-kernels"
GET_KERNEL = f"kernels.get_kernel({REPO!r}, version=1, trust_remote_code=[{REPO!r}], "


@pytest.fixture
def env(hub, tmp_path):
    need_loader()
    return hub.environment(tmp_path / "home")


def run_main_job(call, env, cwd):
    script = f"{MAIN_JOB}\nimport kernels, pathlib\nmain_job({call}backend={BACKEND!r}))"
    run(sys.executable, "-c", script, env=env, cwd=cwd)


def test_a_published_kernel_loads_online_and_then_from_the_cache(hub, env, tmp_path):
    tool("publish", REPO, "--build", BUILD, env=env)
    run_main_job(GET_KERNEL, env, tmp_path)
    assert any(re.match(r"GET .*/resolve/.*\.abi3\.so", request) for request in hub.requests)

    hub.requests.clear()
    run_main_job(GET_KERNEL, env | {"HF_HUB_OFFLINE": "1"}, tmp_path)
    assert hub.requests == []


def write_lock(hub, folder):
    """As docs/publishing.md tells users to."""
    lock = re.search(r"```json\n(.*?)```", (ROOT / "docs/publishing.md").read_text(), re.S)[1]
    lock = lock.replace("YOUR-NAME/gemm-kernels", REPO).replace("COMMIT", hub.branches[REPO]["v1"])
    (folder / "kernels.lock").write_text(lock)


def test_a_locked_kernel_is_downloaded_and_then_loads_offline(hub, env, tmp_path):
    tool("publish", REPO, "--build", BUILD, env=env)
    write_lock(hub, tmp_path)
    [script] = importlib.metadata.entry_points(group="console_scripts", name="kernels")
    command = f"import {script.module} as cli; cli.{script.attr}()"
    run(sys.executable, "-c", command, "download", ".", env=env, cwd=tmp_path)

    hub.requests.clear()
    load = f"kernels.load_kernel({REPO!r}, lockfile=pathlib.Path('kernels.lock'), "
    run_main_job(load, env, tmp_path)
    assert hub.requests == []


def test_a_lock_file_holds_its_commit_after_the_branch_moves(hub, env, tmp_path, other_version):
    tool("publish", REPO, "--build", BUILD, env=env)
    write_lock(hub, tmp_path)
    tool("publish", REPO, "--build", other_version, env=env)

    script = f"""{MAIN_JOB}
import kernels, pathlib
lock = pathlib.Path("kernels.lock")
locked = kernels.get_locked_kernel({REPO!r}, lockfile=lock, trust_remote_code=[{REPO!r}])
main_job(locked)
assert not hasattr(locked, "OTHER_VERSION")
assert kernels.load_kernel({REPO!r}, lockfile=lock) is locked
assert {GET_KERNEL}backend={BACKEND!r}).OTHER_VERSION
"""
    run(sys.executable, "-c", script, env=env, cwd=tmp_path)


def test_publishing_again_replaces_a_variant_and_keeps_the_others(hub, env, other_version):
    tool("publish", REPO, "--build", BUILD, env=env)
    hub.files(REPO, "v1")["build/another-variant/metadata.json"] = b"{}"
    before = dict(hub.files(REPO, "v1"))
    tool("publish", REPO, "--build", other_version, env=env)

    replaced = f"build/{find_variant(BACKEND, other_version).name}/"
    kept = {name: data for name, data in before.items() if not name.startswith(replaced)}
    new = {f"build/{name}": data for name, data in read_folder(other_version).items()}
    assert hub.files(REPO, "v1") == kept | new


def test_the_example_on_the_card_runs(hub, env, tmp_path):
    tool("publish", REPO, "--build", BUILD, env=env)
    card = hub.files(REPO, "main")["README.md"].decode()
    example = re.search(r"```python\n(.*?)```", card, re.S)[1]
    run(sys.executable, "-c", example + "assert y.shape == (16, 256)", env=env, cwd=tmp_path)


def test_laying_out_uploads_nothing_and_overwrites_nothing(hub, env, tmp_path):
    arguments = [REPO, "--build", BUILD, "--to", tmp_path / "repo"]
    tool("publish", *arguments, env=env)
    assert read_folder(tmp_path / "repo" / "build") == read_folder(BUILD)
    assert REPO in (tmp_path / "repo" / "README.md").read_text()
    assert "is not an empty folder" in tool("publish", *arguments, env=env, fails=True)
    assert hub.requests == []


def test_a_wrong_token_gets_advice(env):
    output = tool("publish", REPO, "--build", BUILD, env=env | {"HF_TOKEN": "hf_no"}, fails=True)
    assert "hf auth login" in output


def test_bad_input_is_refused_before_any_request(hub, env, tmp_path):
    def refusal(repo, build):
        return tool("publish", repo, "--build", build, env=env, fails=True)

    assert "names no owner" in refusal("gemm-kernels", BUILD)
    assert "a/b/c" in refusal("a/b/c", BUILD)
    assert "holds no variant" in refusal(REPO, tmp_path / "absent")
    edited = shutil.copytree(find_variant(BACKEND), tmp_path / "build" / "variant")
    (edited / "_ops.py").write_text("")
    assert "differs from its digest in _ops.py" in refusal(REPO, edited.parent)
    assert hub.requests == []


def test_metadata_has_the_digest_that_the_loader_computes():
    need_loader()
    from kernels._rust import Digest, DigestAlgorithm

    for backend in {"cpu", BACKEND}:
        variant = find_variant(backend)
        metadata = json.loads((variant / "metadata.json").read_text())
        digest = Digest.hash_variant(DigestAlgorithm.SHA256, variant)
        assert metadata["digest"]["files"] == digest.files
        assert f"{metadata['id']}.abi3.so" in digest.files
