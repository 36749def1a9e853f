"""Scales for each row or matrix, without their last axes of size 1, as checkpoints hold them."""

from dataclasses import replace

import pytest
import torch

from ..promises.test_gradients import gradients
from ..support import reference
from ..support.checks import MOE_TOLERANCE, assert_close, assert_exact, expect
from ..support.data import BF16, F32
from ..support.formats import packed_weights
from ..support.reference import E4M3

ROWS = (1, None)
# A square matrix would fit its scales the wrong way round too.
sizes = pytest.mark.parametrize(("n", "k"), [(40, 256), (128, 128)])
byte_types = pytest.mark.parametrize("dtype", [E4M3, torch.int8], ids=str)


def short(operand):
    return operand[0], operand[1].squeeze((-2, -1))


@sizes
@byte_types
def test_dense_products(gk, data, dtype, n, k):
    a, b = data.exact((2, 5, k), ROWS, dtype), data.exact((n, k), ROWS, dtype)
    assert_exact(gk.gemm(short(a), short(b)), expect(reference.gemm, a, b))
    assert_exact(gk.dequantize(short(b)), expect(reference.real, b))


@sizes
@byte_types
def test_linear_and_its_gradient(gk, data, dtype, n, k):
    x, weight, gradient = (
        data.normal((5, k)),
        data.exact((n, k), ROWS, dtype),
        data.integers((5, n)),
    )
    rows = expect(reference.as_input_of, x, weight, BF16)
    assert_close(gk.linear(x, short(weight)), expect(reference.gemm, rows, weight))
    (of_x,) = gradients(lambda x: gk.linear(x, short(weight)), [x], gradient)
    assert_exact(of_x, gradient.cpu().double() @ expect(reference.real, weight))


@pytest.mark.parametrize("block", [ROWS, (None, None)], ids=str)
@byte_types
def test_groups_and_experts(gk, data, dtype, block):
    x, gate_up, down, *routing = data.layer(9, 128, 64, 3, top_k=2, dtype=dtype, block=block)
    a = data.exact((9, 128), ROWS, dtype)
    result = gk.grouped_gemm(short(a), short(gate_up), data.indices([2, 2, 9]))
    assert_exact(result, expect(reference.grouped_gemm, a, gate_up, [2, 2, 9]))

    def layer(x, form=short):
        return gk.moe(x, form(gate_up), form(down), *routing)

    assert_close(layer(x), expect(reference.moe, x, gate_up, down, *routing), MOE_TOLERANCE)
    assert torch.equal(*gradients(layer, [x], x), *gradients(lambda x: layer(x, tuple), [x], x))


@sizes
def test_einsum_and_deep_gemm(gk, data, n, k):
    a, b = data.exact((3, 5, k), ROWS), data.exact((3, n, k), ROWS)
    expected = expect(reference.gemm, a, b)
    assert_exact(gk.einsum(short(a), short(b), "g m k, g n k -> g m n"), expected)
    left, right, d = (a[0][0], a[1][0, :, 0]), (b[0][0].t(), b[1][0, :, 0]), data.nans((5, n), F32)
    gk.deep_gemm.fp8_gemm_nn(left, right, d)
    assert_exact(d, expected[0])


@sizes
@pytest.mark.parametrize("format", ["int4", "uint4"])
def test_4_bit_weights(gk, data, format, n, k):
    known, x = packed_weights(gk, data, (n, k), format, ROWS), data.normal((5, k))
    scale, points = known.operand.scale, known.operand.zero_point
    weight = replace(
        known.operand, scale=scale[:, 0], zero_point=None if points is None else points[:, 0]
    )
    assert_close(gk.linear(x, weight), reference.gemm(x.cpu(), known.values.bfloat16()))
    assert_exact(gk.dequantize(weight.t(), F32), known.values.T)
    assert_exact(gk.dequantize(gk.stack_experts([weight]), F32), known.values[None])


@pytest.mark.parametrize("count", [256, 2])
def test_one_axis_of_scales_never_runs_along_k(gk, data, count):
    weight = data.integers((40, 256), E4M3), data.put(torch.ones(count))
    with pytest.raises(ValueError, match=rf"weight.scale has shape \[{count}\]"):
        gk.linear(data.normal((5, 256)), weight)
