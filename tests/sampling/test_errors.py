"""This family's bad arguments: see support/errors.py."""

import math

import pytest
import torch

from ..support import errors
from ..support.errors import zeros


def valid_arguments(data, function):
    if function == "sample":
        return {"logits": data.normal((3, 10))}
    target = data.normal((3, 3, 10)).softmax(2)
    ids = data.indices([[1, 2]] * 3)
    return {"draft_ids": ids, "draft_probs": target[:, :2], "target_probs": target}


CASES = [
    ("sample", "logits", zeros(2, 3, 10), ValueError, "2, 3, 10"),
    ("sample", "logits", zeros(3, 0), ValueError, "0 words"),
    ("sample", "logits", zeros(3, 10, dtype=torch.float64), TypeError, "float64"),
    ("sample", "temperature", -1.0, ValueError, "-1"),
    ("sample", "temperature", math.nan, ValueError, "nan"),
    ("sample", "temperature", zeros(4), ValueError, r"\[4\]"),
    ("sample", "top_k", -2, ValueError, "-2"),
    ("sample", "top_k", 2.5, TypeError, "2.5"),
    ("sample", "top_k", zeros(3), TypeError, "float32"),
    ("sample", "top_p", 90, ValueError, "90"),
    ("sample", "top_p", [0.9] * 3, TypeError, "list"),
    ("sample", "min_p", -0.5, ValueError, "-0.5"),
    ("sample", "generator", 7, TypeError, "7"),
    ("verify_draft", "draft_ids", zeros(3, 2), TypeError, "float32"),
    ("verify_draft", "draft_probs", zeros(3, 2, 9), ValueError, "3, 2, 9"),
    ("verify_draft", "target_probs", zeros(3, 2, 10), ValueError, "3, 2, 10"),
]


@errors.each_bad_argument(CASES)
def test_a_bad_argument(gk, data, case):
    errors.check_bad_argument(gk, data, valid_arguments, case)


@pytest.mark.parametrize("function", ["sample", "verify_draft"])
def test_the_other_arguments_are_valid(gk, data, function):
    errors.check_valid(getattr(gk, function), valid_arguments(data, function))


@pytest.mark.gpu
def test_a_generator_on_another_device(gk, data):
    arguments = valid_arguments(data, "sample") | {"generator": torch.Generator()}
    errors.assert_refused(gk.sample, arguments, "generator", ValueError, "cpu")
