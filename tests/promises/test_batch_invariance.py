"""With `batch_invariant=True`, the other rows and their number change no bit of a row."""

import pytest
import torch

from ..support import reference
from ..support.checks import assert_close, assert_same_bits, check_moe, expect
from ..support.data import ALL_BLOCKS, BF16, F16, F32
from ..support.reference import E4M3

ROWS = 4096
# Each holds the last row, at another place in its tile.
BATCHES = [slice(ROWS - m, ROWS) for m in (1, 2, 9, 31, 32, 64, 100, 129, 300, 1100)]


@pytest.fixture
def sizes(device):
    """On the GPU, N and K for which few rows would get a split sum."""
    return (576, 7168) if device == "cuda" else (40, 384)


def rows_of(operand, rows):
    if isinstance(operand, torch.Tensor):
        return operand[rows]
    return tuple(part if part.numel() == 1 else part[rows] for part in operand)


def assert_invariant(function):
    whole = function(slice(0, ROWS))
    for rows in BATCHES:
        assert_same_bits(function(rows), whole[rows])
    return whole


@pytest.mark.parametrize("blocks", [name for name in ALL_BLOCKS if not name.startswith("128")])
def test_scaled_gemm(gk, data, sizes, blocks):
    (n, k), (a_block, b_block) = sizes, ALL_BLOCKS[blocks]
    a, b = data.operand((ROWS, k), a_block), data.weight((n, k), b_block)
    options = {"bias": data.normal([n]), "alpha": 0.7, "activation": "silu"}
    whole = assert_invariant(
        lambda rows: gk.gemm(rows_of(a, rows), b, out_dtype=F32, batch_invariant=True, **options)
    )
    assert_close(whole, expect(reference.gemm, a, b, **options))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_plain_gemm(gk, data, sizes, dtype):
    n, k = sizes
    a, b, c = (
        data.normal((ROWS, k), dtype),
        data.weight((n, k), dtype=dtype),
        data.normal((ROWS, n)),
    )
    whole = assert_invariant(
        lambda rows: gk.gemm(a[rows], b, c=c[rows], beta=0.3, out_dtype=F32, batch_invariant=True)
    )
    assert_close(whole, expect(reference.gemm, a, b, c=c, beta=0.3))


def test_fp32_on_the_cpu(gk):
    a, b = torch.randn(ROWS, 200), torch.randn(40, 200)
    assert_invariant(lambda rows: gk.gemm(a[rows], b, batch_invariant=True))


@pytest.mark.parametrize("block", [(128, 128), (1, None), (None, None)], ids=str)
def test_linear(gk, data, sizes, block):
    n, k = sizes
    x, weight = data.normal((ROWS, k), F32), data.weight((n, k), block)
    whole = assert_invariant(lambda rows: gk.linear(x[rows], weight, batch_invariant=True))
    assert_close(whole, expect(reference.gemm, reference.quantize(x, block=(1, block[1])), weight))


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_grouped_gemm(gk, data, sizes, dtype):
    n, k = sizes
    a, b = data.operand((ROWS, k), dtype=dtype), data.weight((3, n, k), dtype=dtype)
    ends = [3500, ROWS - 20, ROWS]

    def function(rows):
        offsets = data.indices([max(0, end - rows.start) for end in ends])
        return gk.grouped_gemm(rows_of(a, rows), b, offsets, out_dtype=F32, batch_invariant=True)

    assert_close(assert_invariant(function), expect(reference.grouped_gemm, a, b, ends))


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_moe(gk, data, dtype):
    hidden, inner = (2048, 768) if data.device == "cuda" else (128, 32)
    _, gate_up, down, ids, weights = data.layer(ROWS, hidden, inner, 8, 2, dtype)
    x = data.normal((ROWS, hidden), F32 if dtype == E4M3 else dtype, spread=2.0)
    whole = assert_invariant(
        lambda rows: gk.moe(x[rows], gate_up, down, ids[rows], weights[rows], batch_invariant=True)
    )
    checked = check_moe(gk, x[:128], gate_up, down, ids[:128], weights[:128], batch_invariant=True)
    assert_same_bits(whole[:128], checked)


def test_a_cap_on_sms_changes_no_bit(gk, data, sizes):
    n, k = sizes
    a, b = data.operand((40, k)), data.weight((n, k))
    free = gk.gemm(a, b, out_dtype=F32, batch_invariant=True)
    with gk.configure(max_sms=3):
        assert_same_bits(gk.gemm(a, b, out_dtype=F32, batch_invariant=True), free)
