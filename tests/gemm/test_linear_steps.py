"""`linear` with a norm before its product, and a gate or a residual after it."""

import math

import pytest
import torch

from ..quantize.test_norms import norm
from ..support import reference
from ..support.checks import TOLERANCES, assert_close, assert_same_bits
from ..support.data import BF16, F16, F32, FLOATS, LAYOUTS
from ..support.errors import assert_refused
from ..support.reference import E4M3

ROWS = [1, 2, 3, 4, 5, 16, 40, 140]
KINDS = ["fp8", "fp8 by row", "int8", "int4", "plain"]


def weight_of(gk, data, kind, shape, dtype):
    """The operand, and its values for the reference."""
    if kind == "int4":
        packed = gk.quantize_packed(data.normal(shape, dtype, shape[1] ** -0.5), "int4")
        return packed, gk.dequantize(packed, dtype)
    types = {"int8": torch.int8, "plain": dtype}
    weight = data.weight(shape, (128, 128) if kind == "fp8" else (1, None), types.get(kind, E4M3))
    return weight, weight


def sums(x, values, bias):
    return reference.gemm(reference.as_input_of(x, values, x.dtype), values, bias=bias)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("m", [1, 2, 3, 4])
@pytest.mark.parametrize(("n", "k"), [(72, 16), (264, 656), (64, 7168), (2048, 1408)])
def test_few_rows_are_quantised_to_the_bits_of_quantize(gk, data, dtype, m, n, k):
    x, weight = data.normal((m, k), dtype), data.weight((n, k))
    x[-1, : k // 2] *= 1e-3
    assert_same_bits(gk.linear(x, weight), gk.gemm(gk.quantize(x), weight, out_dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (24576, 4096), (4096, 12288), (76_800, 640)])
@pytest.mark.parametrize("m", [1, 4])
def test_few_rows_of_large_layers(gk, data, m, n, k):
    x, weight = data.normal((m, k)), data.big_weight((n, k))
    plain = gk.gemm(gk.quantize(x), weight, out_dtype=F32)
    assert_same_bits(gk.linear(x, weight), gk.gemm(gk.quantize(x), weight))
    gate, up = plain.double().chunk(2, -1)
    assert_close(gk.linear(x, weight, gated=True), gate * gate.sigmoid() * up)


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("m", ROWS)
def test_a_norm_before(gk, data, kind, m):
    """The normed rows are whole numbers times a power of two, which every path holds exactly."""
    weight, values = weight_of(gk, data, kind, (264, 640), BF16)
    signs = data.put(2.0 * torch.randint(2, (m, 640)) - 1).to(BF16)
    x = signs * data.put(3 * 2.0 ** torch.randint(-3, 3, (m, 1))).to(BF16)
    terms = data.integers([640])
    terms[::32] = 126 if kind == "int8" else 6
    x[0], options = 3 * signs[0], {"eps": 0.0, "weight_offset": 1.0}
    expected = sums(norm(x, terms, **options).to(BF16), values, None)
    assert_close(gk.linear(x, weight, norm_weight=terms, norm_eps=0.0, norm_offset=1.0), expected)
    halved = gk.linear(x[:1], weight, norm_weight=terms, norm_eps=27.0, norm_offset=1.0)
    assert_close(halved, expected[:1] / 2)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("m", [1, 4, 9])
def test_a_norm_of_any_values(gk, data, dtype, m):
    x, terms, weight = (
        data.normal((m, 2064), dtype),
        data.normal([2064], dtype),
        data.weight((264, 2064)),
    )
    x[:, :1000] *= 4
    expected = sums(norm(x, terms, eps=1e-6).float(), weight, None)
    # One value in thousands lies so near the middle of two codes that fp32 rounds it the other way.
    assert_close(gk.linear(x, weight, norm_weight=terms), expected, 4e-3)


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize(("inner", "activation"), [(256, None), (164, "gelu_tanh"), (33, "relu")])
def test_a_gate_after(gk, data, kind, m, inner, activation):
    weight, values = weight_of(gk, data, kind, (2 * inner, 384), BF16)
    x, bias = data.normal((m, 384)), data.normal([2 * inner])
    gate, up = sums(x, values, bias).chunk(2, -1)
    result = gk.linear(x, weight, bias, gated=True, activation=activation)
    # With many rows the sums are rounded before the gate too.
    tolerance = TOLERANCES[BF16] * (2 if m > 64 else 1)
    assert_close(result, reference.ACTIVATIONS[activation or "silu"](gate) * up, tolerance)


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("m", ROWS)
def test_a_residual_after(gk, data, kind, dtype, m):
    weight, values = weight_of(gk, data, kind, (266, 384), dtype)
    x, bias, residual = (
        data.normal((m, 384), dtype),
        data.normal([266], dtype),
        data.normal((m, 266), dtype),
    )
    assert_close(gk.linear(x, weight, bias, residual=residual), sums(x, values, bias) + residual)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(gk, data, layout):
    weight, x, residual = (
        data.weight((264, 384)),
        data.normal((2, 2, 384)),
        data.normal((2, 2, 264)),
    )
    result = gk.linear(data.put(x.cpu(), layout), weight, residual=data.put(residual.cpu(), layout))
    assert_same_bits(result, gk.linear(x, weight, residual=residual))


@pytest.mark.parametrize("gated", [False, True])
def test_a_rows_bits_can_be_its_own(gk, data, gated):
    x, weight, terms = data.normal((140, 384)), data.weight((512, 384)), data.normal([384])
    options = {"norm_weight": terms, "gated": gated, "batch_invariant": True}
    assert_same_bits(gk.linear(x[:2], weight, **options), gk.linear(x, weight, **options)[:2])


def test_a_row_that_is_not_finite_spoils_only_itself(gk, data):
    x, weight = data.normal((3, 384)), data.weight((264, 384))
    x[1, 200] = math.inf
    for options in ({}, {"norm_weight": data.normal([384])}, {"gated": True}):
        finite = gk.linear(x, weight, **options).isfinite()
        assert finite[[0, 2]].all() and not finite[1].any()


@pytest.mark.parametrize("gated", [False, True])
def test_gradients(gk, data, gated):
    shapes = {"x": (7, 96), "weight": (40, 96), "bias": [40], "norm_weight": [96]}
    shapes |= {} if gated else {"residual": (7, 40)}
    ours = {name: data.normal(shape, F32, 0.3).requires_grad_() for name, shape in shapes.items()}
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in ours.items()}
    expected = norm(exact["x"], exact["norm_weight"], eps=1e-6) @ exact["weight"].T + exact["bias"]
    gate, up = expected.chunk(2, -1)
    expected = gate * gate.sigmoid() * up if gated else expected + exact["residual"]
    result, given = gk.linear(**ours, gated=gated), data.normal(expected.shape, F32)
    assert_close(result, expected.detach())
    result.backward(given)
    expected.backward(given.double())
    for name, tensor in ours.items():
        assert_close(tensor.grad, exact[name].grad)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("norm_weight", lambda data: {"norm_weight": data.normal([15])}),
        ("norm_offset", lambda data: {"norm_offset": 1.0}),
        ("norm_eps", lambda data: {"norm_weight": data.normal([16]), "norm_eps": math.nan}),
        ("residual", lambda data: {"residual": data.normal([8])}),
        ("residual", lambda data: {"residual": data.normal((2, 8)), "activation": "relu"}),
        ("residual", lambda data: {"residual": data.normal((2, 4)), "gated": True}),
        ("weight", lambda data: {"weight": data.normal((7, 16)), "gated": True}),
    ],
)
def test_bad_arguments(gk, data, name, change, trains):
    valid = {"x": data.normal((2, 16)).requires_grad_(trains), "weight": data.normal((8, 16))}
    assert_refused(gk.linear, valid | change(data), name, ValueError)
