"""`linear` with a sparse weight, and the steps around its product."""

import pytest
import torch
import torch.nn.functional as F

from ..support import reference
from ..support.checks import assert_close, assert_exact, expect
from ..support.data import BF16, F16, F32
from ..support.reference import E4M3
from .support import I8, TYPES, sparse_weight

N, K = 40, 288


def sums_of(x, dense, bias=None):
    rows = reference.as_input_of(x.flatten(0, -2), dense, x.dtype)
    return reference.gemm(rows, dense, bias=bias).unflatten(0, x.shape[:-1])


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("block", [(128, 128), (1, None)], ids=str)
@pytest.mark.parametrize("rows", [(1, 1), (2, 35)], ids=str)
def test_the_input_is_quantised_like_the_weight(gk, data, rows, block, dtype):
    x, bias = data.normal((*rows, K), F16 if dtype == F16 else BF16), data.normal((N,))
    weight, dense = sparse_weight(gk, data, data.weight((N, K), block, dtype))
    result = gk.linear(x, weight, bias, activation="gelu")
    assert result.dtype == x.dtype
    assert_close(result, F.gelu(expect(sums_of, x, dense, bias)))


@pytest.mark.parametrize("dtype", [E4M3, I8], ids=str)
def test_a_static_input_scale(gk, data, dtype):
    x = data.put(torch.randint(-3, 4, (5, K)) / 4)
    x[0, 0] = 1000  # which saturates
    weight, dense = sparse_weight(gk, data, data.exact((N, K), (1, None), dtype))
    result = gk.linear(x, weight, input_scale=data.put(torch.tensor([0.25])))
    rows = reference.saturate(4 * x.cpu(), dtype).double() / 4
    assert_exact(result, expect(reference.gemm, rows, dense))


@pytest.mark.parametrize("dtype", [BF16, E4M3, I8], ids=str)
def test_a_norm_before_and_a_residual_after(gk, data, dtype):
    # Rows of one magnitude have an exact norm, so that rounding it changes nothing.
    signs = torch.randint(2, (5, K)) * 2.0 - 1
    x = data.put((signs * 2.0 ** torch.arange(5)[:, None]).to(BF16))
    gain, residual = data.integers((K,)), data.normal((5, N))
    weight, dense = sparse_weight(gk, data, data.weight((N, K), dtype=dtype))
    norm = {"norm_weight": gain, "norm_eps": 0.0, "norm_offset": 4.0}
    normed = (signs * (gain.cpu() + 4)).to(BF16)
    expected = expect(sums_of, normed, dense) + residual.cpu()
    assert_close(gk.linear(x, weight, residual=residual, **norm), expected)


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_gate(gk, data, activation, dtype):
    x, bias = data.normal((6, K), F32 if dtype == E4M3 else BF16), data.normal((N,))
    weight, dense = sparse_weight(gk, data, data.weight((N, K), dtype=dtype))
    gate, up = expect(sums_of, x, dense, bias).chunk(2, -1)
    expected = reference.ACTIVATIONS[activation or "silu"](gate) * up
    assert_close(gk.linear(x, weight, bias, gated=True, activation=activation), expected)


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_no_columns_leave_the_bias(gk, data, dtype):
    weight, _ = sparse_weight(gk, data, data.exact((N, 0), (1, None), dtype))
    bias = data.normal((N,))
    assert_exact(gk.linear(data.normal((3, 0)), weight, bias), bias.double().expand(3, N))
