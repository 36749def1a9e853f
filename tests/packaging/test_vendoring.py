import sys

import pytest

from tools.files import read_folder, write_folder
from tools.load import find_variant
from tools.manifest import ROOT

from .support import BACKEND, BUILD, MAIN_JOB, need_loader, need_modules, run, tool


def test_the_example_model_runs_offline_beside_another_version(hub, tmp_path, other_version):
    need_loader()
    need_modules("transformers")
    model, env = tmp_path / "model", hub.environment(tmp_path / "home")
    run(sys.executable, ROOT / "examples/vendored_model/modeling_fp8_mlp.py", model, env=env)
    tool("vendor", model, "--build", BUILD)

    script = f"""{MAIN_JOB}
import kernels, pathlib, transformers
other = kernels.get_local_kernel(pathlib.Path({str(other_version)!r}), backend={BACKEND!r})
main_job(other)

model = transformers.AutoModel.from_pretrained("model", trust_remote_code=True).to({BACKEND!r})
x = torch.randn(7, 256, device={BACKEND!r})
want = torch.nn.functional.silu(x.double() @ model.up.weight.double().T)
want = want @ model.down.weight.double().T
# Four operands are rounded to FP8, by about 2.7% each.
assert 0.01 < (model(x) - want).norm() / want.norm() < 0.07

[vendored] = [k.module for k in kernels.get_loaded_kernels() if k.module is not other]
assert pathlib.Path(vendored.__file__).resolve().is_relative_to(pathlib.Path("model").resolve())
assert vendored._ops.ops is not other._ops.ops
main_job(vendored)
main_job(other)
"""
    run(sys.executable, "-c", script, env=env, cwd=tmp_path)
    assert hub.requests == []


def test_only_the_chosen_variant_is_copied(tmp_path):
    variant = find_variant(BACKEND)
    tool("vendor", tmp_path, "--build", BUILD, "--variant", variant.name)
    copied = tmp_path / "gemm-kernels"
    assert [folder.name for folder in (copied / "build").iterdir()] == [variant.name]
    assert read_folder(copied / "build" / variant.name) == read_folder(variant)
    assert (copied / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


def test_another_build_is_replaced_only_on_request(tmp_path):
    write_folder(tmp_path / "gemm-kernels", {"build/old/metadata.json": b"{}"})
    assert "--replace" in tool("vendor", tmp_path, "--build", BUILD, fails=True)
    assert read_folder(tmp_path) == {"gemm-kernels/build/old/metadata.json": b"{}"}
    tool("vendor", tmp_path, "--build", BUILD, "--replace")
    tool("vendor", tmp_path, "--build", BUILD)
    assert read_folder(tmp_path / "gemm-kernels" / "build") == read_folder(BUILD)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (".", ["--replace"], "holds notes.txt"),
        (".", ["--variant", "cu99"], "has no cu99; it holds torch-stable-abi"),
        ("absent", [], "is not a folder"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, model, options, message):
    write_folder(tmp_path / "gemm-kernels", {"notes.txt": b"mine"})
    assert message in tool("vendor", tmp_path / model, "--build", BUILD, *options, fails=True)
    assert read_folder(tmp_path) == {"gemm-kernels/notes.txt": b"mine"}
