"""The CPU wheel, from the objects that are here already. release/ tests the one with CUDA."""

import re
import sys
import zipfile

import pytest
import torch

from tools.load import find_variant, load_package
from tools.manifest import ROOT

from ..models.support import smollm_folder
from .support import clean_environment, need, need_modules, pip_install, run
from .wheels import check_installation, installed_package


def build_wheel(folder, backend, fails=False):
    need_modules("build", "hatchling")
    need((ROOT / ".cache" / "objects").is_dir(), "the objects of `make build`")
    options = ["--wheel", "--no-isolation", "--skip-dependency-check", "--outdir", folder]
    env = {"GEMM_KERNELS_BACKEND": backend}
    return run(sys.executable, "-m", "build", *options, ROOT, cwd=folder, env=env, fails=fails)


def test_the_wheel_works_in_a_clean_environment(tmp_path):
    build_wheel(tmp_path, "cpu")
    [wheel] = tmp_path.glob("gemm_kernels-*-cp39-abi3-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert all(name.startswith("gemm_kernels") for name in archive.namelist())
    python = clean_environment(tmp_path / "venv")
    pip_install(python, "--no-index", wheel)
    assert "No module named 'kernels'" in run(python, "-c", "import kernels", fails=True)
    check_installation(python, tmp_path, "cpu")

    arguments = ["-m", "gemm_kernels", "generate", smollm_folder(), "--format", "int4"]
    arguments += ["--prompt", "What is the capital of France?", "--max-new-tokens", "8"]
    assert "install the extra gemm-kernels[generate]" in run(python, *arguments, fails=True)
    with_the_extra = {"PYTHONPATH": str(installed_package(python).parent)}
    answer = run(sys.executable, *arguments, "--device", "cpu", cwd=tmp_path, env=with_the_extra)
    assert "Paris" in answer
    assert re.search(r"8 tokens, .* tokens per second\n113 MB of weights", answer)
    assert not (find_variant("cpu") / "_generate.py").exists()


def test_an_unknown_back_end_is_refused(tmp_path):
    assert "it must be cpu or cuda" in build_wheel(tmp_path, "gpu", fails=True)


@pytest.mark.gpu
def test_a_cpu_build_says_why_it_refuses_a_cuda_tensor():
    try:
        find_variant("cpu")
    except FileNotFoundError:
        pytest.skip("needs the CPU variant")
    with pytest.raises(RuntimeError, match="CPU-only"):
        load_package("cpu").quantize(torch.ones(4, 128, device="cuda"))
