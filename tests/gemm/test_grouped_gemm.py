"""`grouped_gemm`, with offsets and in the masked layout."""

import itertools
import random

import pytest
import torch

from ..support import reference
from ..support.checks import (
    assert_close,
    assert_exact,
    assert_gaps_untouched,
    assert_same_bits,
    assert_untouched,
    expect,
    values_of,
)
from ..support.data import (
    ALL_BLOCKS,
    BF16,
    F16,
    F32,
    FLOATS,
    LAYOUTS,
    Data,
    ragged_size,
    random_operand,
)
from ..support.reference import E4M3, E5M2

both_types = pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
INT32_MAX = 2**31 - 1


def operands(data, rows, groups, dtype=E4M3, n=200, k=272):
    a = data.exact((*rows, k), dtype=dtype)
    return a, data.exact((groups, n, k), (128, 128), dtype)


def check_offsets(
    gk, data, a, b, ends, out_dtype=BF16, layout="contiguous", index_type=torch.int32
):
    """Rows past the last offset are zero in a fresh result, and untouched in `out`."""
    offsets = data.put(data.indices(ends, index_type), layout)
    expected = expect(reference.grouped_gemm, a, b, ends)
    fresh = gk.grouped_gemm(a, b, offsets, out_dtype=out_dtype)
    assert fresh.dtype == out_dtype
    assert_exact(fresh, expected)

    out = data.nans(expected.shape, out_dtype, layout)
    assert gk.grouped_gemm(a, b, offsets, out=out) is out
    used = max([0, *ends])
    assert_exact(out[:used], expected[:used])
    assert_untouched(out[used:])
    assert_gaps_untouched(out)


def check_counts(gk, data, a, b, counts, out_dtype=BF16, layout="contiguous", **options):
    indices = data.put(data.indices(counts), layout)
    expected = expect(reference.gemm, a, b)
    out = data.nans(expected.shape, out_dtype, layout)
    assert gk.grouped_gemm(a, b, counts=indices, out=out, **options) is out
    assert_gaps_untouched(out)
    out, expected = out.cpu(), expected.cpu()
    for group, count in enumerate(max(0, count) for count in counts):
        assert_exact(out[group, :count], expected[group, :count])
        assert_untouched(out[group, count:])
        expected[group, count:] = 0
    assert_exact(gk.grouped_gemm(a, b, counts=indices, out_dtype=out_dtype, **options), expected)


@pytest.mark.parametrize("blocks", ALL_BLOCKS)
@pytest.mark.parametrize("ends", [[3, 4, 20], [150, 151, 420]], ids=str)
def test_accuracy(gk, data, blocks, ends):
    a_block, b_block = ALL_BLOCKS[blocks]
    a, b = data.operand((ends[-1], 1024), a_block), data.weight((3, 200, 1024), b_block)
    expected = expect(reference.grouped_gemm, a, b, ends)
    result = gk.grouped_gemm(a, b, data.indices(ends))
    assert result.dtype == BF16
    assert_close(result, expected)
    assert_close(gk.grouped_gemm(a, b, data.indices(ends), out_dtype=F32), expected)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_plain_floats_keep_their_type(gk, data, dtype):
    a, b = data.operand((200, 520), dtype=dtype), data.weight((3, 136, 520), dtype=dtype)
    result = gk.grouped_gemm(a, b, data.indices([7, 150, 200]))
    assert result.dtype == dtype
    assert_close(result, expect(reference.grouped_gemm, a, b, [7, 150, 200]))


def test_fp32_on_the_cpu(gk):
    data = Data("cpu")
    check_offsets(gk, data, *operands(data, [40], 3, F32), [7, 7, 30], F32)


@both_types
@pytest.mark.parametrize(
    "counts",
    [[16, 0, 16], [0, 0, 0], [0, 300, 0], [130, 0, 7], [128, 128], [1] * 40, [0] * 1030 + [5]],
    ids=lambda counts: str(counts[-3:]),
)
def test_empty_and_full_groups(gk, data, dtype, counts):
    a, b = operands(data, [sum(counts)], len(counts), dtype, n=24 if len(counts) > 99 else 200)
    check_offsets(gk, data, a, b, list(itertools.accumulate(counts)))


@both_types
@pytest.mark.parametrize("ends", [[16, 40], [0, 0], []], ids=str)
def test_rows_past_the_last_offset(gk, data, dtype, ends):
    check_offsets(gk, data, *operands(data, [64], len(ends), dtype), ends)


@pytest.mark.parametrize(("n", "k"), [(0, 128), (72, 0), (1, 1)])
def test_degenerate_sizes(gk, data, n, k):
    check_offsets(gk, data, *operands(data, [9], 2, n=n, k=k), [2, 7])


@pytest.mark.memcheck
@both_types
@pytest.mark.parametrize("ends", [[1, 1, 130, 257], [3, 4, 4, 9]], ids=str)
def test_ragged_groups(gk, data, dtype, ends):
    check_offsets(gk, data, *operands(data, ends[-1:], 4, dtype), ends)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "ends",
    [[90, 20, 100], [-5, 30, -INT32_MAX], [10, 131, 5000], [INT32_MAX] * 3, [-1, 2**32 + 7, 9]],
    ids=str,
)
def test_wrong_offsets_are_clamped(gk, data, ends):
    index_type = torch.int64 if max(ends) > INT32_MAX else torch.int32
    check_offsets(gk, data, *operands(data, [130], 3), ends, index_type=index_type)


@pytest.mark.memcheck
@pytest.mark.parametrize("counts", [[67, 0, 3], [-4, 68, INT32_MAX]], ids=str)
def test_ragged_and_wrong_counts(gk, data, counts):
    check_counts(gk, data, *operands(data, (3, 67), 3), counts)


@both_types
@pytest.mark.parametrize("expected_rows", [None, 1, 30, 5000])
def test_expected_rows_is_only_a_hint(gk, data, dtype, expected_rows):
    a, b = operands(data, (4, 260), 4, dtype)
    check_counts(gk, data, a, b, [260, 0, 129, 1], expected_rows=expected_rows)


@both_types
def test_nan_in_unused_rows_and_groups_reaches_nothing(gk, data, dtype):
    a, b = operands(data, [64], 3, dtype)
    offsets = data.indices([5, 5, 30])
    clean = gk.grouped_gemm(a, b, offsets)
    for unused in (values_of(a)[30:], values_of(b)[1]):
        unused.copy_(data.nans(unused.shape, dtype))
    assert_same_bits(gk.grouped_gemm(a, b, offsets), clean)


@pytest.mark.gpu
@pytest.mark.parametrize(("groups", "rows"), [(4, 2000), (32, 192), (32, 20), (256, 2)])
def test_more_than_one_wave(gk, data, groups, rows):
    ends = torch.randint(2 * rows, [groups]).cumsum(0).tolist()
    a, b = gk.quantize(data.normal((ends[-1], 1024))), data.big_weight((groups, 2048, 1024))
    result = gk.grouped_gemm(a, b, data.indices(ends))
    assert_close(result, expect(reference.grouped_gemm, a, b, ends))


@pytest.mark.parametrize("seed", range(60))
def test_any_groups_layout_scale_and_type(gk, data, seed):
    rng = random.Random(seed)
    counts = [
        rng.choice([0, ragged_size(rng, 140), ragged_size(rng, 20)])
        for _ in range(rng.randint(1, 6))
    ]
    n, k, spare = ragged_size(rng, 300), ragged_size(rng, 500), rng.choice([1, 1, 70])
    types = rng.choice([(E4M3, E4M3)] * 4 + [(E5M2, E4M3), (BF16, BF16), (F16, F16)])
    b = random_operand(data, rng, (len(counts), n, k), types[1])
    options = {"out_dtype": rng.choice([*FLOATS, BF16, E4M3]), "layout": rng.choice(LAYOUTS)}
    if seed % 3:
        a = random_operand(data, rng, (sum(counts) + spare, k), types[0])
        options["index_type"] = rng.choice([torch.int32, torch.int64])
        check_offsets(gk, data, a, b, list(itertools.accumulate(counts)), **options)
    else:
        a = random_operand(data, rng, (len(counts), max(counts) + spare, k), types[0])
        check_counts(gk, data, a, b, counts, **options)
