"""The gated norm and its gradients."""

import pytest

from ..support.checks import assert_same_bits
from ..support.data import BF16, F32, FLOATS, LAYOUTS
from . import reference
from .support import ROUNDED_ONCE, check, laid_out


def norm_inputs(data, shape, dtype=BF16):
    x, z = data.normal(shape, dtype), data.normal(shape, dtype)
    weight, bias = data.normal(shape[-1:], dtype), data.normal(shape[-1:], F32)
    return {"x": x, "weight": weight, "bias": bias, "z": z}


def check_norm(gk, inputs):
    check(gk.mamba.rmsnorm_fn, reference.norm, inputs, ROUNDED_ONCE[inputs["x"].dtype])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("before", [False, True])
def test_groups(gk, data, dtype, before):
    inputs = norm_inputs(data, (2, 19, 96), dtype)
    check_norm(gk, inputs | {"group_size": 48, "norm_before_gate": before, "eps": 0.1})


@pytest.mark.parametrize("shape", [(3, 5120), (64,), (2, 1, 2, 3, 40), (0, 8), (2, 0, 8)], ids=str)
def test_shapes(gk, data, shape):
    check_norm(gk, norm_inputs(data, shape) | {"norm_before_gate": False})


def test_no_columns(gk, data):
    inputs = norm_inputs(data, (3, 0))
    assert_same_bits(gk.mamba.rmsnorm_fn(**inputs), inputs["x"])


def test_no_gate_or_bias(gk, data):
    check_norm(gk, norm_inputs(data, (5, 128)) | {"z": None, "bias": None})


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged_groups_in_any_layout(gk, data, layout):
    check_norm(gk, laid_out(data, norm_inputs(data, (2, 3, 40)), layout) | {"group_size": 20})
