"""`linear`: quantising the input, then the product."""

import random

import pytest
import torch

from ..support import reference
from ..support.checks import assert_close, assert_exact, assert_same_bits, expect
from ..support.data import BF16, F32, FLOATS, LAYOUTS, ragged_size, random_operand
from ..support.reference import E4M3, E5M2

WEIGHT_BLOCKS = [(128, 128), (1, 128), (1, None), (None, None), (64, 64), (1, 32)]


def reference_linear(x, weight, bias=None, activation=None):
    rows = reference.as_input_of(x.reshape(-1, x.shape[-1]), weight, x.dtype)
    result = reference.gemm(rows, weight, bias=bias, activation=activation)
    return result.view(*x.shape[:-1], result.shape[-1])


def check_linear(gk, x, *arguments, compare=assert_close, **options):
    result = gk.linear(x, *arguments, **options)
    assert result.dtype == x.dtype
    compare(result, expect(reference_linear, x, *arguments, **options))
    return result


@pytest.mark.parametrize("block", WEIGHT_BLOCKS, ids=str)
@pytest.mark.parametrize("x_type", FLOATS, ids=str)
@pytest.mark.parametrize("m", [3, 16, 140])
def test_rows_are_quantised_in_the_weights_blocks(gk, data, block, x_type, m):
    check_linear(gk, data.normal((m, 704), x_type), data.weight((264, 704), block))


@pytest.mark.parametrize("m", [3, 140])
def test_an_e5m2_weight_gets_an_e5m2_input(gk, data, m):
    check_linear(gk, data.normal((m, 384)), data.weight((264, 384), dtype=E5M2))


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_bias_and_activation(gk, data, activation, dtype):
    x, weight = data.normal((2, 7, 384)), data.weight((264, 384), dtype=dtype)
    check_linear(gk, x, weight, data.normal([264]), activation=activation)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_plain_weights_leave_the_input_as_it_is(gk, data, dtype):
    check_linear(gk, data.normal((9, 384), dtype), data.weight((264, 384), dtype=dtype))


@pytest.mark.parametrize("m", [3, 140])
@pytest.mark.parametrize("block", [(128, 128), (None, None)], ids=str)
@pytest.mark.parametrize("scale_type", [F32, BF16], ids=str)
def test_a_fixed_input_scale_saturates(gk, data, m, block, scale_type):
    x, weight = data.normal((m, 384), F32), data.weight((264, 384), block)
    scale = torch.tensor(0.004).to(scale_type)  # values past 1.8 do not fit
    a = reference.saturate(x.cpu() * (1 / scale.float()), E4M3), scale
    result = gk.linear(x, weight, input_scale=data.put(scale))
    assert_close(result, expect(reference.gemm, a, weight))


def test_compute_dtype_quantises_both_sides(gk, data):
    x, weight = data.normal((40, 384)), data.weight((264, 384), dtype=BF16)
    quantised = expect(reference.quantize, weight, block=(128, 128))
    assert_close(gk.linear(x, weight, compute_dtype=E4M3), expect(reference_linear, x, quantised))


@pytest.mark.parametrize("m", [1, 16, 140])
def test_it_equals_quantize_then_gemm(gk, data, m):
    x, weight = data.normal((m, 1024)), data.weight((264, 1024))
    separate = gk.gemm(gk.quantize(x), weight, batch_invariant=True)
    assert_same_bits(gk.linear(x, weight, batch_invariant=True), separate)


@pytest.mark.parametrize("shape", [(384,), (0, 384), (2, 0, 384), (2, 3, 4, 384)], ids=str)
def test_leading_axes(gk, data, shape):
    x, weight = data.exact_input(shape), data.exact((72, 384), (128, 128))
    result = gk.linear(x, weight)
    assert_exact(result, expect(reference.gemm, x, weight))


def test_an_empty_sum_gives_the_bias(gk, data):
    bias = data.normal([72])
    result = gk.linear(data.normal((3, 0)), data.exact((72, 0), (128, 128)), bias)
    assert_same_bits(result, bias.expand(3, 72))


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("block", [(128, 128), (None, None)], ids=str)
def test_a_row_that_is_not_finite_spoils_no_other(gk, data, fault, block):
    x, weight = data.normal((5, 400)), data.weight((200, 400), block)
    clean = gk.linear(x, weight)
    x[4, 0] = fault
    result = gk.linear(x, weight)
    assert not result[4].isfinite().any()
    assert_same_bits(result[:4], clean[:4])


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 7, 16, 17, 300])
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (24576, 1536), (2880, 2880)])
def test_layers_of_real_models(gk, data, m, n, k):
    check_linear(gk, data.normal((m, k)), data.big_weight((n, k)))


@pytest.mark.memcheck
@pytest.mark.parametrize(("m", "n", "k"), [(3, 200, 2064), (13, 131, 129), (257, 136, 272)])
def test_ragged_shapes(gk, data, m, n, k):
    x, weight = data.exact_input((m, k)), data.exact((n, k), (128, 128))
    check_linear(gk, x, weight, data.integers([n]), compare=assert_exact)


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_layout_scale_and_type(gk, data, seed):
    rng = random.Random(seed)
    m, n, k = ragged_size(rng, 160), ragged_size(rng, 300), ragged_size(rng, 700)
    x = data.put(
        data.exact_input((*rng.choice([(), (2,)]), m, k), rng.choice(FLOATS)), rng.choice(LAYOUTS)
    )
    weight = random_operand(data, rng, (n, k), rng.choice([E4M3, E4M3, E5M2, x.dtype]))
    result = gk.linear(x, weight)
    expected = expect(reference_linear, x, weight)
    if k > 1 and not isinstance(weight, torch.Tensor) and weight[1].shape[-1] == k:
        assert_close(result, expected, 2.0**-8)  # a scale for each element of x is not exact
    else:
        assert_exact(result, expected)
