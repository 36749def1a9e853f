"""Bad arguments of `mhc_pre` and `mhc_post`."""

import pytest
import torch

from ..support import errors
from ..support.data import F16
from ..support.errors import zeros
from .support import INPUTS

NAMES = {
    "mhc_pre": ["streams", "fn", "scale", "base"],
    "mhc_post": ["y", "streams", "post", "comb"],
}


def valid_arguments(data, function):
    return dict(zip(NAMES[function], INPUTS[function](data, [3], 16), strict=True))


@errors.each_bad_argument(
    [
        ("mhc_pre", "streams", zeros(3, 5, 16), ValueError, r"\[3, 5, 16\].*4, D"),
        ("mhc_pre", "streams", zeros(4), ValueError, r"\[4\]"),
        ("mhc_pre", "streams", zeros(), ValueError, "4, D"),
        ("mhc_pre", "streams", zeros(3, 4, 16, dtype=torch.float64), TypeError, "float64"),
        ("mhc_pre", "streams", None, TypeError, "None"),
        ("mhc_pre", "fn", zeros(64, 24), ValueError, r"\[24, 64\]"),
        ("mhc_pre", "fn", zeros(24, 64, dtype=torch.int8), TypeError, "int8"),
        ("mhc_pre", "scale", zeros(1), ValueError, r"\[3\]"),
        ("mhc_pre", "scale", 1.0, TypeError, "float"),
        ("mhc_pre", "base", zeros(1, 24), ValueError, r"\[1, 24\]"),
        ("mhc_pre", "rounds", 0, ValueError, "1 to 1000"),
        ("mhc_pre", "rounds", 1001, ValueError, "1001"),
        ("mhc_pre", "rounds", 2.0, TypeError, "int"),
        ("mhc_pre", "eps", -1.0, ValueError, "-1"),
        ("mhc_pre", "eps", zeros(), TypeError, "Tensor"),
        ("mhc_pre", "norm_eps", float("nan"), ValueError, "nan"),
        ("mhc_post", "y", zeros(3, 1, 16), ValueError, r"\[3, 1, 16\]"),
        ("mhc_post", "y", zeros(3, 16, dtype=F16), TypeError, "float16.*bfloat16"),
        ("mhc_post", "streams", zeros(3, 64), ValueError, r"\[3, 64\]"),
        ("mhc_post", "streams", [1.0], TypeError, "list"),
        ("mhc_post", "post", zeros(3, 4, 1), ValueError, r"\[3, 4, 1\]"),
        ("mhc_post", "comb", zeros(4, 4), ValueError, r"\[3, 4, 4\]"),
        ("mhc_post", "comb", zeros(3, 4, 4, dtype=torch.int32), TypeError, "int32"),
    ]
)
def test_a_bad_argument(gk, data, case):
    errors.check_bad_argument(gk, data, valid_arguments, case)


@pytest.mark.parametrize("function", NAMES)
def test_the_arguments_are_otherwise_valid(gk, data, function):
    errors.check_valid(getattr(gk, function), valid_arguments(data, function))


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "name"), [("mhc_pre", "base"), ("mhc_post", "comb")])
def test_one_argument_on_the_cpu(gk, data, function, name):
    errors.check_one_on_the_cpu(getattr(gk, function), valid_arguments(data, function), name)
