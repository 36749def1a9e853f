"""A bad argument raises before anything is written, and the message names it and what it was."""

import pytest
import torch

from ..support.data import BF16
from ..support.errors import (
    check_bad_argument,
    check_valid,
    each_bad_argument,
    fp8,
    zeros,
)


def valid_arguments(data, function):
    return {
        "quantize": {"x": data.normal((6, 256))},
        "dequantize": {"q": data.exact((6, 256))},
    }[function]


BAD_ARGUMENTS = [
    ("quantize", "x", zeros(6, 256, dtype=torch.float64), TypeError, "float64"),
    ("quantize", "x", zeros(6, 256, dtype=torch.int32), TypeError, "int32"),
    ("quantize", "x", [1.0, 2.0], TypeError, "list"),
    ("quantize", "x", zeros(), ValueError, r"\[\]|0"),
    ("quantize", "dtype", BF16, TypeError, "bfloat16"),
    ("quantize", "block", (1, 100), ValueError, "100"),
    ("quantize", "block", (0, 128), ValueError, "0"),
    ("quantize", "block", (1, -128), ValueError, "-128"),
    ("quantize", "block", (1, 128, 128), ValueError, "128"),
    ("quantize", "block", 128, (TypeError, ValueError), "128|int"),
    ("dequantize", "q", fp8(6, 256, scales=(6, 3)), ValueError, "3"),
    ("dequantize", "q", (zeros(6, 256), zeros(6, 2)), TypeError, "float32"),
    ("dequantize", "q", "weights", TypeError, "str"),
    ("dequantize", "dtype", torch.int32, TypeError, "int32"),
]


@each_bad_argument(BAD_ARGUMENTS)
def test_a_bad_argument(gk, data, case):
    check_bad_argument(gk, data, valid_arguments, case)


@pytest.mark.parametrize("function", sorted({function for function, *_ in BAD_ARGUMENTS}))
def test_the_other_arguments_are_valid(gk, data, function):
    check_valid(getattr(gk, function), valid_arguments(data, function))
