"""A bad argument raises before anything is written, and the message names it and what it was."""

import pytest
import torch

from ..support.data import BF16, F32
from ..support.errors import (
    check_bad_argument,
    check_one_on_the_cpu,
    check_valid,
    each_bad_argument,
    fp8,
    zeros,
)
from ..support.reference import E4M3


def valid_arguments(data, function):
    names = "x", "gate_up", "down", "expert_ids", "expert_weights"
    return {
        "route": {"logits": data.normal((6, 16)), "top_k": 2},
        "moe": dict(zip(names, data.layer(6, 256, 128, experts=3, top_k=2), strict=True)),
    }[function]


BAD_ARGUMENTS = [
    ("route", "logits", zeros(6, 1025), ValueError, "1025"),
    ("route", "logits", zeros(6, 16, dtype=torch.int32), TypeError, "int32"),
    ("route", "top_k", 0, ValueError, "0"),
    ("route", "top_k", -1, ValueError, "-1"),
    ("route", "top_k", 17, ValueError, "17"),
    ("route", "top_k", 2.5, TypeError, "float|2.5"),
    ("route", "scoring", "tanh", ValueError, "tanh"),
    ("route", "bias", zeros(15), ValueError, "15"),
    ("route", "num_groups", 5, ValueError, "5"),
    ("route", "num_groups", 0, ValueError, "0"),
    ("route", "num_groups", 2**32 + 2, ValueError, "4294967298"),
    ("route", "top_groups", 2, ValueError, "2"),
    ("route", "top_groups", 0, ValueError, "0"),
    ("moe", "x", zeros(6, 256, dtype=E4M3), TypeError, "e4m3"),
    ("moe", "gate_up", fp8(3, 256, 384, scales=(3, 2, 3)), ValueError, "384"),
    ("moe", "gate_up", fp8(3, 255, 256, scales=(3, 2, 2)), ValueError, "255"),
    ("moe", "gate_up", fp8(3, 256, 256, scales=(3, 3, 1, 2)), ValueError, "3, 3, 1, 2"),
    ("moe", "down", fp8(3, 256, 64, scales=(3, 2, 1)), ValueError, "64"),
    ("moe", "down", fp8(4, 256, 128, scales=(4, 2, 1)), ValueError, "4"),
    ("moe", "down", zeros(3, 256, 128, dtype=BF16), TypeError, "bfloat16"),
    ("moe", "expert_ids", zeros(6, 2), TypeError, "float32"),
    ("moe", "expert_ids", zeros(5, 2, dtype=torch.int32), ValueError, "5"),
    ("moe", "expert_weights", zeros(6, 3), ValueError, "6, 3"),
    ("moe", "gate_up_bias", zeros(3, 128), ValueError, "128"),
    ("moe", "down_bias", zeros(256), ValueError, "256"),
    ("moe", "activation", "tanh", ValueError, "tanh"),
]


@each_bad_argument(BAD_ARGUMENTS)
def test_a_bad_argument(gk, data, case):
    check_bad_argument(gk, data, valid_arguments, case)


@pytest.mark.parametrize("function", sorted({function for function, *_ in BAD_ARGUMENTS}))
def test_the_other_arguments_are_valid(gk, data, function):
    check_valid(getattr(gk, function), valid_arguments(data, function))


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "name"), [("moe", "down")])
def test_tensors_on_two_devices(gk, data, function, name):
    check_one_on_the_cpu(getattr(gk, function), valid_arguments(data, function), name)


@pytest.mark.gpu
def test_fp32_is_refused_where_cuda_has_no_kernel_for_it(gk, data):
    with pytest.raises(NotImplementedError, match="float32"):
        gk.moe(*data.layer(6, 64, 32, experts=2, top_k=1, dtype=F32))
