"""A bad argument is named, and nothing is written."""

import math

import pytest
import torch

from ..support.errors import assert_refused, check_bad_argument, each_bad_argument, zeros
from .support import BOOL, F64, I64


def valid_arguments(data, function):
    x, index = data.put((zeros(4, 6), zeros(2, dtype=I64)))
    ones, row = x + 1, data.put(zeros(6))
    return {"input": x, "out": ones} | {
        "exp": {},
        "gelu": {},
        "to": {},
        "clamp": {"min": 0},
        "add": {"other": row},
        "bitwise_and": {"input": x.long(), "other": 1, "out": ones.long()},
        "lt": {"other": 1.5, "out": ones.bool()},
        "where": {"condition": x.bool(), "other": row},
        "sum": {"dim": 0, "out": ones[0]},
        "mean": {"dim": 0, "out": ones[0]},
        "norm": {"dim": 0, "out": ones[0]},
        "cumsum": {"dim": 1},
        "cummax": {"dim": 1, "out": (ones, ones.long())},
        "softmax": {"dim": 1},
        "layer_norm": {"normalized_shape": [6]},
        "group_norm": {"num_groups": 2},
        "batch_norm": {"running_mean": row, "running_var": row + 1, "training": True},
        "index_select": {"dim": 0, "index": index, "out": ones[:2]},
        "index_copy": {"dim": 0, "index": index, "source": x[:2] + 2},
    }[function]


@each_bad_argument(
    [
        ("exp", "input", zeros(4, 6, dtype=I64), TypeError, "int64"),
        ("exp", "input", 2.0, TypeError, "float"),
        ("exp", "out", zeros(4, 6, dtype=F64), TypeError, "float64"),
        ("exp", "out", zeros(6), ValueError, r"\[6\]"),
        ("exp", "other", 1, TypeError, "takes input and out"),
        ("gelu", "approximate", "erf", ValueError, "erf"),
        ("to", "dtype", torch.complex64, TypeError, "complex64"),
        ("to", "dtype", F64, TypeError, "float32"),
        ("clamp", "min", None, ValueError, "None"),
        ("add", "other", zeros(5), ValueError, r"\[5\]"),
        ("add", "other", zeros(6, dtype=F64), TypeError, "float64"),
        ("add", "other", 2**63, ValueError, "int64"),
        ("add", "alpha", zeros(1), TypeError, "a number"),
        ("bitwise_and", "other", 0.5, TypeError, "0.5"),
        ("bitwise_and", "other", zeros(6, dtype=torch.int32), TypeError, "int32"),
        ("bitwise_and", "input", zeros(4, 6), TypeError, "float32"),
        ("lt", "out", zeros(4, 6), TypeError, "bool"),
        ("where", "condition", zeros(4, 6), TypeError, "bool"),
        ("sum", "dim", 2, ValueError, "-2 to 1"),
        ("sum", "dim", (0, -2), ValueError, "once"),
        ("sum", "dim", 0.5, TypeError, "0.5"),
        ("sum", "out", zeros(4), ValueError, r"\[6\]"),
        ("mean", "input", zeros(4, 6, dtype=BOOL), TypeError, "bool"),
        ("norm", "p", math.nan, ValueError, "NaN"),
        ("cumsum", "dim", -3, ValueError, "-3"),
        ("cumsum", "dim", 2**32, ValueError, "-2 to 1"),
        ("cummax", "out", zeros(4, 6), TypeError, "values, indices"),
        ("softmax", "dim", None, TypeError, "None"),
        ("softmax", "out", zeros(6, 4), ValueError, r"\[6, 4\]"),
        ("layer_norm", "normalized_shape", [4], ValueError, r"\[4\]"),
        ("layer_norm", "weight", zeros(1), ValueError, r"\[1\]"),
        ("layer_norm", "bias", zeros(6, dtype=F64), TypeError, "float64"),
        ("layer_norm", "eps", -1.0, ValueError, "-1"),
        ("group_norm", "num_groups", 4, ValueError, "6 channels"),
        ("batch_norm", "running_var", None, TypeError, "None"),
        ("batch_norm", "running_var", zeros(6, dtype=I64), TypeError, "int64"),
        ("batch_norm", "input", zeros(1, 6), ValueError, "two values"),
        ("index_select", "index", zeros(2), TypeError, "float32"),
        ("index_select", "index", zeros(2, 1, dtype=I64), ValueError, r"\[2, 1\]"),
        ("index_copy", "source", zeros(3, 6), ValueError, r"\[2, 6\]"),
        ("index_copy", "source", zeros(2, 6, dtype=F64), TypeError, "float64"),
    ]
)
def test_a_bad_argument(gk, data, case):
    getattr(gk.tensor, case[0])(**valid_arguments(data, case[0]))
    check_bad_argument(gk.tensor, data, valid_arguments, case)


@pytest.mark.parametrize("name", ["exp", "cumsum", "softmax", "layer_norm", "index_copy"])
def test_an_out_that_overlaps(gk, data, name):
    memory, arguments = data.put(zeros(5, 6)), valid_arguments(data, name)
    for out in (memory[1:], memory[4].expand(4, 6)):
        arguments |= {"input": memory[:4], "out": out}
        assert_refused(getattr(gk.tensor, name), arguments, "out", ValueError, "overlaps")


@pytest.mark.parametrize("dtype", [F64, torch.int16, BOOL], ids=str)
def test_the_other_families_refuse_the_toolkits_types(gk, data, dtype):
    x = data.put(zeros(4, 32, dtype=dtype))
    for call in (gk.quantize, gk.rms_norm, gk.sample, lambda x: gk.gemm(x, x)):
        with pytest.raises(TypeError, match=f"has dtype {str(dtype).removeprefix('torch.')}, but"):
            call(x)
