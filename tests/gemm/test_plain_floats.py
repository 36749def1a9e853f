"""`gemm` on fp16, bf16 and fp32."""

from functools import partial

import pytest
import torch

from ..support import reference
from ..support.checks import TOLERANCES, assert_close, assert_exact, check_gemm, expect
from ..support.data import BF16, F16, F32, FLOATS, LAYOUTS

FP32_TOLERANCE = 1e-5  # TF32 would give 3e-4
ORDERS = ["contiguous", "transposed"]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("a_layout", ORDERS)
@pytest.mark.parametrize("b_layout", ORDERS)
@pytest.mark.parametrize(("m", "n", "k"), [(136, 200, 264), (5, 131, 4099)])
def test_every_transposition_with_and_without_c(gk, data, dtype, a_layout, b_layout, m, n, k):
    a = data.put(data.operand((m, k), dtype=dtype), a_layout)
    b = data.put(data.weight((n, k), dtype=dtype), b_layout)
    tolerance = FP32_TOLERANCE if dtype == F32 else TOLERANCES[dtype]
    result = gk.gemm(a, b)
    assert result.dtype == dtype
    assert_close(result, expect(reference.gemm, a, b), tolerance)

    c = data.normal((m, n), dtype)
    expected = expect(reference.gemm, a, b, c=c, alpha=0.7, beta=1.3)
    assert_close(gk.gemm(a, b, c=c, out=c, alpha=0.7, beta=1.3), expected, tolerance)
    expected = expect(reference.gemm, a, b, c=c)
    assert_close(gk.gemm(a, b, c=c, out=c), expected, tolerance)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_16_bit_operands_accumulate_into_fp32(gk, data, dtype, batch_invariant):
    a, b = data.operand((70, 2048), dtype=dtype), data.weight((136, 2048), dtype=dtype)
    options = {"c": data.normal((70, 136), F32), "batch_invariant": batch_invariant}
    check_gemm(gk, data, a, b, F32, compare=partial(assert_close, tolerance=2e-5), **options)


def test_fp32_does_not_become_tf32(gk, data):
    a = data.normal((256, 256), F32)
    assert_exact(gk.gemm(a, data.put(torch.eye(256))), a.cpu().double())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_every_tensor_in_one_layout(gk, data, dtype, layout):
    shapes = (33, 136), (72, 136), (33, 72), [72]
    a, b, c, bias = (data.put(data.integers(shape, dtype), layout) for shape in shapes)
    check_gemm(gk, data, a, b, dtype, compare=assert_exact, layout=layout, c=c, bias=bias)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("m", [1, 16, 512])
def test_a_bias_that_is_sliced_at_any_offset(gk, data, dtype, m):
    a, b, biases = (data.integers(shape, dtype) for shape in ((m, 256), (512, 256), [512 + 64]))
    for offset in (0, 1, 2, 4, 8, 16, 64):
        bias = biases[offset : offset + 512]
        assert_exact(gk.gemm(a, b, bias=bias), expect(reference.gemm, a, b, bias=bias))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_expanded_views(gk, data, dtype):
    a, b = data.integers((1, 64), dtype).expand(9, 64), data.integers((40, 1), dtype).expand(40, 64)
    check_gemm(gk, data, a, b, dtype, compare=assert_exact)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (8, 0, 8), (1, 1, 1), (1, 77, 1), (77, 1, 5)])
def test_degenerate_sizes(gk, data, m, n, k):
    check_gemm(gk, data, data.integers((m, k)), data.integers((n, k)), compare=assert_exact)


@pytest.mark.memcheck
@pytest.mark.parametrize(("m", "n", "k"), [(257, 136, 72), (3, 131, 129)])
def test_ragged_shapes_on_our_own_kernel(gk, data, m, n, k):
    a, b = data.integers((m, k)), data.integers((n, k))
    check_gemm(gk, data, a, b, compare=assert_exact, batch_invariant=True)
