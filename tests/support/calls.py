"""Typical calls, for the promises that hold for all. Each tests/FAMILY/calls.py offers any of:

CALLS            name: make(gk, data) -> Call. Slow tests skip the names with "many" in them.
DIFFERENTIABLE   the names in CALLS that have a backward pass.
WRITING_CACHES   the names in CALLS that refuse a gradient at once.
WRITING_CALLS    like CALLS, for those whose last input is their `out`.
FURTHER_CALLS    like CALLS, for opcheck alone, which must reach every op.
INNER_OPS        the names of ops that run only inside others.
CUDA_ONLY_OPS    the names of ops with no CPU back end, which their own tests check.
FUNCTIONS_OF_X   name: make(gk, data) -> a function of bf16 `[32, 128]`, for `torch.func`.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from .checks import tensors_in


@dataclass
class Call:
    function: Callable
    inputs: tuple

    def __call__(self):
        return self.function(*self.inputs)

    @property
    def tensors(self):
        return tensors_in(self.inputs)

    def load(self, other):
        for tensor, value in zip(self.tensors, other.tensors, strict=True):
            tensor.copy_(value)


def offered(table):
    """That table of every family, joined."""
    joined = {}
    for path in sorted(Path(__file__).parents[1].glob("*/calls.py")):
        module = importlib.import_module(f"..{path.parent.name}.calls", __package__)
        entries = getattr(module, table, {})
        assert not joined.keys() & set(entries), f"{path} repeats a name"
        joined |= entries if isinstance(entries, dict) else dict.fromkeys(entries)
    return joined


def relu_gate_or_skip(device):
    """A custom activation, which on CUDA needs the CuTe DSL."""
    if device == "cuda":
        pytest.importorskip("cutlass")
    return lambda gate, up: gate.relu() * up


def hold_the_stream(milliseconds):
    """Calls made meanwhile queue up, and then run back to back."""
    torch.cuda._sleep(int(2e6 * milliseconds))
