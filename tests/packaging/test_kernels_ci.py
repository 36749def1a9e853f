"""What kernel-builder's `ci-test` runs on each variant. It has only torch, pytest and tests/."""

import importlib
import importlib.util

import pytest
import torch

pytestmark = pytest.mark.kernels_ci


@pytest.fixture(scope="module")
def command():
    """The module behind `python -m gemm_kernels`."""
    if importlib.util.find_spec("tools"):
        package = importlib.import_module("tools.load").load_package()
    else:
        package = importlib.import_module("gemm_kernels")  # the builder sets PYTHONPATH
    return importlib.import_module(".__main__", package.__name__)


def test_the_self_check_passes_on_the_best_device(command, capsys):
    assert command._report(), capsys.readouterr().out
    on_gpu = torch.cuda.is_available() and "_cuda_" in command.add_op_namespace_prefix("")
    assert ("compute capability" in capsys.readouterr().out) == on_gpu


@pytest.mark.parametrize("name", ["gemm", "linear", "moe"])
@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_the_self_check_notices_a_wrong_result(command, monkeypatch, name, factor):
    real = getattr(command, name)
    monkeypatch.setattr(command, name, lambda *arguments: real(*arguments) * factor)
    assert not command._self_check("cpu")
