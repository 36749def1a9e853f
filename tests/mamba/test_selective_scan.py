"""Mamba's selective scan and its gradients."""

from functools import partial

import pytest
import torch

from ..support.checks import assert_close, assert_same_bits
from ..support.data import BF16, F32, FLOATS, LAYOUTS
from . import reference
from .support import ROUNDED_ONCE, check, laid_out, packed, selective_inputs, tokens_of, without

BY_TOKEN = ("u", "delta", "B", "C", "z")


def check_scan(gk, inputs, **options):
    function = partial(gk.mamba.selective_scan_fn, return_last_state=True)
    tolerance = ROUNDED_ONCE[inputs["u"].dtype]
    return check(function, reference.selective_scan, inputs, tolerance, **options)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_types(gk, data, layout, dtype):
    out, state = check_scan(gk, selective_inputs(data, 2, 40, 70, dtype=dtype, layout=layout))
    assert (out.dtype, state.dtype) == (dtype, F32)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged_sizes_in_any_layout(gk, data, layout):
    check_scan(gk, laid_out(data, selective_inputs(data, 1, 35, 37, dstate=19), layout))


def test_nothing_optional(gk, data):
    inputs = selective_inputs(data, 2, 8, 32, dtype=F32)
    inputs = {name: inputs[name] for name in ("u", "A", "B", "C")} | {"delta": inputs["z"].abs()}
    check(gk.mamba.selective_scan_fn, reference.selective_scan, inputs, ROUNDED_ONCE[F32])


@pytest.mark.parametrize(("of_b", "of_c"), [(2, 2), (2, 3), (None, 1), (None, None)])
def test_groups_and_constant_projections(gk, data, of_b, of_c):
    inputs = selective_inputs(data, 2, 6, 20, dstate=5, dtype=F32)
    for name, groups in ("B", of_b), ("C", of_c):
        inputs[name] = data.normal((2, groups, 5, 20) if groups else (6, 5), F32)
    check_scan(gk, inputs)


@pytest.mark.memcheck
@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0), (2, 4, 5, 0), (1, 1, 1, 1)])
def test_no_size_or_one(gk, data, shape):
    check_scan(gk, selective_inputs(data, *shape, dtype=F32))


def test_packed_sequences(gk, data):
    seq_idx = packed(data, [1, 15, 16, 1, 30, 7], [69, 1])
    check_scan(gk, selective_inputs(data, 2, 8, 70, dtype=F32) | {"seq_idx": seq_idx})


def test_nan_stays_in_its_sequence(gk, data):
    inputs = selective_inputs(data, 1, 8, 30) | {"seq_idx": packed(data, [11, 19])}
    clean, state = gk.mamba.selective_scan_fn(**inputs, return_last_state=True)
    for name in BY_TOKEN:
        inputs[name][..., :11] = torch.nan
    out, spoilt = gk.mamba.selective_scan_fn(**inputs, return_last_state=True)
    assert_same_bits((out[..., 11:], spoilt), (clean[..., 11:], state))


def test_strong_decay(gk, data):
    inputs = selective_inputs(data, 1, 8, 40, dtype=F32)
    inputs["delta"][..., 1::3] = 300.0
    check_scan(gk, inputs | {"A": 20 * inputs["A"]})


def test_whole_in_parts_and_by_token_agree(gk, data):
    inputs = selective_inputs(data, 2, 24, 50, dtype=BF16)
    whole, final = gk.mamba.selective_scan_fn(**inputs, return_last_state=True)
    state, parts = inputs["initial_states"], []
    for span in (0, 21), (21, 45):
        part = tokens_of(inputs, BY_TOKEN, 2, *span) | {"initial_states": state}
        out, state = gk.mamba.selective_scan_fn(**part, return_last_state=True)
        parts.append(out)
    for t in range(45, 50):
        u, delta, B, C, z = (inputs[name][..., t] for name in BY_TOKEN)
        A, D, bias, softplus = without(inputs, *BY_TOKEN, "initial_states").values()
        out = gk.mamba.selective_state_update(state, u, delta, A, B, C, D, z, bias, softplus)
        parts.append(out[..., None])
    assert_close(torch.cat(parts, 2), whole.double())
    assert_close(state, final.double(), ROUNDED_ONCE[F32])
