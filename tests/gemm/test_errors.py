"""A bad argument raises before anything is written, and the message names it and what it was."""

import pytest
import torch

from ..support.checks import assert_exact
from ..support.data import BF16, F16, F32
from ..support.errors import (
    assert_refused,
    check_bad_argument,
    check_one_on_the_cpu,
    check_valid,
    each_bad_argument,
    fp8,
    zeros,
)
from ..support.reference import E4M3


def valid_arguments(data, function):
    a, b, stack = data.exact((6, 256)), data.exact((40, 256), (128, 128)), data.exact((3, 40, 256))
    x, out = data.normal((6, 256)), data.nans((6, 40), BF16)
    return {
        "gemm": {"a": a, "b": b, "out": out},
        "linear": {"x": x, "weight": b},
        "grouped_gemm": {"a": a, "b": stack, "offsets": data.indices([1, 2, 6]), "out": out},
    }[function]


BAD_ARGUMENTS = [
    ("gemm", "a", None, TypeError, "None"),
    ("gemm", "a", (zeros(6, 256, dtype=E4M3),), TypeError, "tuple"),
    ("gemm", "a", (zeros(6, 256, dtype=E4M3), 0.5), TypeError, "float"),
    ("gemm", "a", fp8(6, 256, scales=(6, 3)), ValueError, "3"),
    ("gemm", "a", fp8(6, 256, scales=(5, 2)), ValueError, "5"),
    ("gemm", "a", fp8(6, 256, scales=(2,)), ValueError, "2"),
    ("gemm", "a", fp8(6, 256, scales=(1, 6, 2)), ValueError, "1, 6, 2"),
    ("gemm", "a", (zeros(6, 256, dtype=E4M3), zeros(6, 2, dtype=torch.int32)), TypeError, "int32"),
    ("gemm", "a", zeros(6, 256, dtype=BF16), TypeError, "bfloat16"),
    ("gemm", "a", zeros(6, 256, dtype=torch.float64), TypeError, "float64"),
    ("gemm", "b", fp8(40, 384, scales=(1, 3)), ValueError, "384"),
    ("gemm", "b", fp8(2, 40, 256, scales=(2, 1, 2)), ValueError, "2, 40, 256"),
    ("gemm", "b", fp8(256, scales=(2,)), ValueError, "256"),
    ("gemm", "b", fp8(40, 256, scales=(1, 16)), ValueError, "16"),
    ("gemm", "bias", zeros(41), ValueError, "41"),
    ("gemm", "bias", zeros(6, 40), ValueError, "6, 40"),
    ("gemm", "bias", zeros(40, dtype=torch.int32), TypeError, "int32"),
    ("gemm", "bias", 1.5, TypeError, "float"),
    ("gemm", "c", zeros(40, 6), ValueError, "40, 6"),
    ("gemm", "c", zeros(6, 40, dtype=torch.int64), TypeError, "int64"),
    ("gemm", "activation", "tanh", ValueError, "'tanh'.*relu|relu.*'tanh'"),
    ("gemm", "alpha", "two", TypeError, "str|two"),
    ("gemm", "out", zeros(6, 41), ValueError, "41"),
    ("gemm", "out", zeros(6, 40, dtype=torch.int32), TypeError, "int32"),
    ("gemm", "out_dtype", F16, (TypeError, ValueError), "float16"),
    ("linear", "x", zeros(6, 255, dtype=BF16), ValueError, "255"),
    ("linear", "x", zeros(6, 256, dtype=E4M3), TypeError, "e4m3"),
    ("linear", "weight", zeros(40, 256, dtype=F16), TypeError, "float16"),
    ("linear", "weight", fp8(40, 256, scales=(3, 2)), ValueError, "3"),
    ("linear", "bias", zeros(41), ValueError, "41"),
    ("linear", "input_scale", zeros(7), ValueError, "7"),
    ("linear", "compute_dtype", torch.int32, (TypeError, ValueError), "int32"),
    ("grouped_gemm", "a", fp8(3, 2, 256, scales=(3, 2, 2)), ValueError, "3, 2, 256"),
    ("grouped_gemm", "b", fp8(40, 256, scales=(1, 2)), ValueError, "40, 256"),
    ("grouped_gemm", "b", fp8(3, 40, 256, scales=(2, 1, 2)), ValueError, "2, 1, 2"),
    ("grouped_gemm", "offsets", None, (TypeError, ValueError), "counts"),
    ("grouped_gemm", "offsets", [1, 2, 6], TypeError, "list"),
    ("grouped_gemm", "offsets", zeros(4, dtype=torch.int32), ValueError, "4"),
    ("grouped_gemm", "offsets", zeros(3), TypeError, "float32"),
    ("grouped_gemm", "counts", zeros(3, dtype=torch.int32), (TypeError, ValueError), "offsets"),
    ("grouped_gemm", "expected_rows", -4, ValueError, "-4"),
    ("grouped_gemm", "out", zeros(7, 40), ValueError, "7"),
]


@each_bad_argument(BAD_ARGUMENTS)
def test_a_bad_argument(gk, data, case):
    check_bad_argument(gk, data, valid_arguments, case)


@pytest.mark.parametrize("function", sorted({function for function, *_ in BAD_ARGUMENTS}))
def test_the_other_arguments_are_valid(gk, data, function):
    check_valid(getattr(gk, function), valid_arguments(data, function))


@pytest.mark.parametrize(
    ("function", "name"),
    [("gemm", "a"), ("gemm", "b"), ("grouped_gemm", "a"), ("grouped_gemm", "b")],
)
@pytest.mark.parametrize("part", ["data", "scale"])
def test_out_overlaps_an_operand(gk, data, function, name, part):
    arguments = valid_arguments(data, function)
    operand = gk.Quantized(*arguments[name])
    shared = getattr(operand, part)
    size = shared.numel() * shared.element_size()
    memory = torch.zeros(size + 6 * 40 * 2, dtype=torch.uint8, device=data.device)
    arguments[name] = operand._replace(
        **{part: memory[:size].view(shared.dtype).view(shared.shape)}
    )
    arguments["out"] = memory[size - 2 : -2].view(BF16).view(6, 40)  # by one element
    assert_refused(getattr(gk, function), arguments, "out", ValueError)


@pytest.mark.parametrize("function", ["gemm", "grouped_gemm"])
@pytest.mark.parametrize("strides", [(0, 1), (39, 1), (40, 0), (1, 5)], ids=str)
def test_out_overlaps_itself(gk, data, function, strides):
    arguments = valid_arguments(data, function)
    arguments["out"] = arguments["out"].as_strided((6, 40), strides)
    assert_refused(getattr(gk, function), arguments, "out", ValueError)


@pytest.mark.parametrize("name", ["c", "bias"])
def test_out_overlaps_a_term(gk, data, name):
    memory = data.normal((7, 40))
    term = memory[1:] if name == "c" else memory[5]
    arguments = valid_arguments(data, "gemm") | {"out": memory[:6], name: term}
    assert_refused(gk.gemm, arguments, "out", ValueError)


def test_out_may_lie_just_beside_an_operand(gk, data):
    memory = data.integers((12, 40))
    a, b, out = memory[:6], data.integers((40, 40)), memory[6:]
    assert_exact(gk.gemm(a, b, out=out), a.cpu().double() @ b.cpu().double().t())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "name"),
    [("gemm", "b"), ("gemm", "out"), ("linear", "x"), ("grouped_gemm", "offsets")],
)
def test_tensors_on_two_devices(gk, data, function, name):
    check_one_on_the_cpu(getattr(gk, function), valid_arguments(data, function), name)


@pytest.mark.gpu
def test_fp32_is_refused_where_cuda_has_no_kernel_for_it(gk, data):
    a, b = data.normal((6, 64), F32), data.normal((2, 40, 64), F32)
    with pytest.raises(NotImplementedError, match=r"batch_invariant.*float32"):
        gk.gemm(a, b[0], batch_invariant=True)
    with pytest.raises(NotImplementedError, match="float32"):
        gk.grouped_gemm(a, b, data.indices([2, 6]))
