"""A bad argument raises before anything is written, and the message names it and what it was."""

import re

import pytest
import torch
from torch.utils._pytree import tree_map, tree_map_only

from .checks import assert_same_bits, tensors_in
from .data import F32
from .reference import E4M3


def zeros(*shape, dtype=F32):
    return torch.zeros(shape).to(dtype)


def fp8(*shape, scales):
    return zeros(*shape, dtype=E4M3), zeros(*scales)


def assert_refused(function, arguments, name, exception, quoted=""):
    before = [tensor.clone() for tensor in tensors_in(arguments)]
    with pytest.raises(exception) as caught:
        function(**arguments)
    message = str(caught.value)
    assert re.search(rf"\b{name}\b", message) and re.search(quoted, message), message
    assert_same_bits(arguments, before)


def each_bad_argument(cases):
    """Each is a function, an argument, its bad value, the exception, and what that must quote."""
    return pytest.mark.parametrize("case", cases, ids=[f"{case[0]}-{case[1]}" for case in cases])


def check_bad_argument(gk, data, valid_arguments, case):
    function, name, value, exception, quoted = case
    value = tree_map_only(torch.Tensor, data.put, value)
    arguments = valid_arguments(data, function) | {name: value}
    assert_refused(getattr(gk, function), arguments, name, exception, quoted)


def check_valid(function, arguments):
    assert all(
        tensor.cpu().float().isfinite().all() for tensor in tensors_in(function(**arguments))
    )


def check_one_on_the_cpu(function, arguments, name):
    arguments[name] = tree_map(torch.Tensor.cpu, arguments[name])
    assert_refused(function, arguments, name, ValueError, "(?i)cpu")
