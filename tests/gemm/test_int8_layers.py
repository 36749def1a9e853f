"""`quantize` to int8, and the layers that quantise their input for int8 weights."""

import pytest
import torch
import torch.nn.functional as F

from ..support import reference
from ..support.checks import assert_close, assert_same_bits, check_moe
from ..support.data import BF16, F32, FLOATS
from ..support.formats import I8, integers

BLOCKS = [(1, None), (None, None), (1, 128), (128, 128), (1, 32), (1, 1), (64, None)]


@pytest.mark.parametrize("shape", [(130, 256), (2, 5, 139)], ids=str)
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_quantize_gives_the_defined_bits(gk, data, block, shape):
    for dtype, power_of_two in zip(FLOATS, [False, True, False], strict=True):
        x = data.normal(shape, dtype)
        result = gk.quantize(x, I8, block=block, power_of_two=power_of_two)
        expected = reference.quantize(x.cpu(), I8, block, power_of_two)
        assert_same_bits(result, expected)
        assert_same_bits(gk.dequantize(result, F32), reference.real(expected).float())


def test_quantize_rounds_ties_to_even(gk, data):
    x = data.put(torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -1.5, 126.5, -127]]))
    assert gk.quantize(x, I8).data.tolist() == [[127, 0, 2, 2, 0, -2, 126, -127]]


def test_a_block_of_zeros_has_a_finite_scale(gk, data):
    values, scale = gk.quantize(data.put(torch.zeros(3, 256)), I8)
    assert not values.any() and scale.isfinite().all() and (scale > 0).all()


def test_uint8_is_dequantized(gk, data):
    known = integers(gk, data, (9, 256), "uint8", block=(1, 64))
    assert_same_bits(gk.dequantize(known.operand, F32), known.values.float())


@pytest.mark.parametrize("m", [1, 140])
@pytest.mark.parametrize("block", BLOCKS[:5], ids=str)
def test_linear(gk, data, block, m):
    weight, bias = reference.quantize(torch.randn(136, 300) / 17, I8, block), torch.randn(136)
    for dtype in FLOATS:
        x = torch.randn(m, 300).to(dtype)
        rows = reference.as_input_of(x, weight, dtype)
        result = gk.linear(data.put(x), data.put(weight), data.put(bias), activation="gelu")
        assert result.dtype == dtype
        assert_close(result, reference.gemm(rows, weight, bias=bias, activation="gelu"))


def test_a_fixed_input_scale_saturates(gk, data):
    x, weight = torch.randn(9, 256), reference.quantize(torch.randn(40, 256), I8, (1, None))
    result = gk.linear(data.put(x), data.put(weight), input_scale=data.put(torch.tensor(1 / 64)))
    assert_close(result, reference.gemm((64 * x).round().clamp(-128, 127) / 64, weight))


@pytest.mark.parametrize("block", [(1, None), (1, 128)], ids=str)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_stays_in_its_row(gk, data, value, block):
    x, weight = data.normal((5, 256)), data.put(reference.quantize(torch.randn(40, 256), I8, block))
    clean = gk.linear(x, weight)
    x[2, 7] = value
    result = gk.linear(x, weight)
    assert not result[2].isfinite().any()
    assert_same_bits(result[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@pytest.mark.memcheck
@pytest.mark.parametrize("k", [256, 131, 8200])
@pytest.mark.parametrize("block", [(1, None), (1, 128)], ids=str)
@pytest.mark.parametrize("dtype", [I8, reference.E4M3, reference.E5M2], ids=str)
def test_a_fixed_input_scale_hides_no_nan_or_infinity(gk, data, dtype, block, k):
    x, weight = (
        torch.randn(2, 3, k).bfloat16(),
        reference.quantize(torch.randn(40, k), dtype, block),
    )
    x[0, 0, 0] = 3e38  # which is finite, and saturates
    rows = reference.saturate(64 * x.float(), dtype).double() / 64
    expected = reference.gemm(rows, weight, activation="relu")
    x[1, 0, 0], x[1, 1, -1], x[1, 2, 77] = torch.nan, torch.inf, -torch.inf
    scale = data.put(torch.tensor(1 / 64))
    result = gk.linear(data.put(x), data.put(weight), input_scale=scale, activation="relu")
    assert_close(result[0], expected[0])
    assert result[1].isnan().all()


def int8_layer(data, tokens, block, dtype=BF16):
    experts = [torch.randn(4, *shape) / 14 for shape in [(2 * 136, 200), (200, 136)]]
    weights = [data.put(reference.quantize(stack, I8, block)) for stack in experts]
    return data.normal((tokens, 200), dtype), *weights, *data.routing(tokens, 4, 2)


@pytest.mark.parametrize("tokens", [3, 150])
@pytest.mark.parametrize("block", [(1, None), (128, 128), (1, 32), (1, 1)], ids=str)
def test_moe(gk, data, block, tokens):
    check_moe(gk, *int8_layer(data, tokens, block))
    biases = {"gate_up_bias": data.normal((4, 272)), "down_bias": data.normal((4, 200))}
    check_moe(gk, *int8_layer(data, tokens, block, F32), interleaved=True, **biases)


def test_moe_with_a_custom_activation(gk, data):
    if data.device == "cuda":
        pytest.importorskip("cutlass")

    def gated(gate, up):
        return F.relu(gate) * up

    check_moe(gk, *int8_layer(data, 9, (1, None)), activation=gated, gated=gated)
