"""Bad arguments of state-space layers."""

import pytest
import torch

from ..support.data import F32
from ..support.errors import assert_refused, check_bad_argument, each_bad_argument, zeros
from .arguments import one_token
from .support import chunk_inputs, conv_inputs, selective_inputs, without

CONV, UPDATE = "causal_conv1d_fn", "causal_conv1d_update"
SELECTIVE, CHUNK = "selective_scan_fn", "mamba_chunk_scan_combined"
STEP, NORM = "selective_state_update", "rmsnorm_fn"
INT = torch.int32


def valid_arguments(data, function):
    conv, chunk = conv_inputs(data, 2, 8, 5), chunk_inputs(data, 2, 5, 4, 8, 2, 16)
    return {
        CONV: conv | {"return_final_states": True},
        UPDATE: without(conv, "initial_states") | {"conv_state": conv["initial_states"]},
        SELECTIVE: selective_inputs(data, 2, 8, 5),
        CHUNK: chunk | {"chunk_size": 64},
        STEP: one_token(chunk, 0) | {"state": chunk["initial_states"]},
        NORM: {"x": data.normal((2, 8)), "weight": data.normal([8]), "bias": None},
    }[function]


@each_bad_argument(
    [
        (CONV, "x", zeros(2, 8), ValueError, r"\[2, 8\]"),
        (CONV, "weight", zeros(8, 5), ValueError, "width 5"),
        (CONV, "bias", zeros(7), ValueError, r"\[7\]"),
        (CONV, "seq_idx", zeros(2, 5), TypeError, "float32"),
        (CONV, "initial_states", zeros(2, 8, 4), ValueError, r"\[2, 8, 3\]"),
        (CONV, "final_states_out", zeros(2, 8, 4), ValueError, r"\[2, 8, 3\]"),
        (CONV, "activation", "gelu", ValueError, "gelu"),
        (UPDATE, "conv_state", zeros(2, 8, 2), ValueError, "at least 3"),
        (UPDATE, "cache_seqlens", zeros(3, dtype=INT), ValueError, r"\[3\]"),
        (UPDATE, "conv_state_indices", zeros(3, dtype=INT), ValueError, r"\[3\]"),
        (SELECTIVE, "delta", zeros(2, 8, 4), ValueError, r"\[2, 8, 4\]"),
        (SELECTIVE, "A", zeros(8, 16, dtype=torch.complex64), TypeError, "complex64"),
        (SELECTIVE, "B", zeros(2, 3, 16, 5), ValueError, "3 groups"),
        (SELECTIVE, "C", zeros(2, 5, 16), ValueError, r"\[2, 16, 5\]"),
        (SELECTIVE, "delta_bias", zeros(1), ValueError, r"\[8\]"),
        (CHUNK, "dt", zeros(2, 5, 4, 8), ValueError, r"\[2, 5, 4\]"),
        (CHUNK, "C", zeros(2, 5, 1, 16), ValueError, r"\[2, 5, 2, 16\]"),
        (CHUNK, "D", zeros(8), ValueError, r"\[H\], or \[H, P\]"),
        (CHUNK, "initial_states", zeros(2, 4, 16, 8), ValueError, r"\[2, 4, 8, 16\]"),
        (CHUNK, "chunk_size", 0, ValueError, "0"),
        (CHUNK, "dt_limit", (1.0, 0.0), ValueError, r"\(1, 0\)"),
        (CHUNK, "return_varlen_states", True, ValueError, "cu_seqlens"),
        (CHUNK, "state_dtype", torch.int8, TypeError, "int8"),
        (STEP, "state", zeros(3, 4, 8, 16), ValueError, "3 states"),
        (STEP, "A", zeros(4), ValueError, r"\[4, 8, 16\]"),
        (STEP, "state_batch_indices", zeros(2), TypeError, "float32"),
        (NORM, "group_size", 3, ValueError, "divide"),
        (NORM, "z", zeros(8), ValueError, r"\[2, 8\]"),
        (NORM, "eps", -1.0, ValueError, "-1"),
    ]
)
def test_a_bad_argument(gk, data, case):
    check_bad_argument(gk.mamba, data, valid_arguments, case)


@pytest.mark.parametrize(("function", "name"), [(STEP, "state"), (UPDATE, "conv_state")])
def test_a_state_that_rows_share_is_refused(gk, data, function, name):
    arguments = valid_arguments(data, function)
    arguments[name] = arguments[name][:1].expand_as(arguments[name])
    assert_refused(getattr(gk.mamba, function), arguments, name, ValueError, "overlaps itself")


def test_cu_seqlens_needs_one_row(gk, data):
    arguments = valid_arguments(data, CHUNK) | {"return_varlen_states": True, "state_dtype": F32}
    arguments["cu_seqlens"] = data.indices([0, 5])
    assert_refused(getattr(gk.mamba, CHUNK), arguments, "cu_seqlens", ValueError, "one row")
