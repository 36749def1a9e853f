"""Imports single modules of the libraries in requirements-dequantizers.txt."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

import pytest

from ..packaging.support import need

FOLDER = str(Path(sys.prefix, "dequantizers"))


def _add_bare_package(name, search_path):
    """Without running its __init__.py, which would import the dependencies that are left out."""
    spec = importlib.machinery.PathFinder.find_spec(name, search_path)
    need(spec, f"{name}, from requirements-dequantizers.txt")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    return spec.submodule_search_locations


@contextlib.contextmanager
def _forgotten_afterwards(*names):
    """Or transformers and peft would take the libraries for installed."""
    before = set(sys.modules)
    try:
        yield
    finally:
        for module in set(sys.modules) - before:
            if module.split(".")[0] in names:
                del sys.modules[module]


def _bare_module(name):
    search_path, parts = [FOLDER, *sys.path], name.split(".")
    for depth in range(1, len(parts)):
        search_path = _add_bare_package(".".join(parts[:depth]), search_path)
    return importlib.import_module(name)


def auto_gptq(module):
    with _forgotten_afterwards("auto_gptq"):
        return _bare_module(f"auto_gptq.nn_modules.qlinear.{module}").QuantLinear


def auto_round():
    """Its GPTQ layer that stores zero points as they are."""
    with _forgotten_afterwards("auto_round", "auto_round_extension"):
        _bare_module("auto_round.utils.bit_packing")
        sys.modules["auto_round.utils"].get_packing_device = lambda device: "cpu"
        return _bare_module("auto_round_extension.torch.qlinear_torch").QuantLinear


def auto_awq():
    with _forgotten_afterwards("awq"):
        return _bare_module("awq.utils.packing_utils").dequantize_gemm


@functools.cache  # it registers torch ops, which a process can do only once
def bitsandbytes_modules():
    """By name. They import each other late, so they must be in sys.modules while they run."""
    if "bitsandbytes" not in sys.modules:
        spec = importlib.machinery.PathFinder.find_spec("bitsandbytes", [FOLDER, *sys.path])
        need(spec, "bitsandbytes, from requirements-dequantizers.txt")
        with _forgotten_afterwards("bitsandbytes"), pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "kernels", None)  # or it would ask the Hub for a kernel
            sys.modules["bitsandbytes"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["bitsandbytes"])
            return bitsandbytes_modules.__wrapped__()
    return {name: module for name, module in sys.modules.items() if name.startswith("bitsandbytes")}
