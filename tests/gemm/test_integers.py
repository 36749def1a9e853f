"""Products of 8-bit, 4-bit and binary integers, against int64 and float64."""

import itertools

import pytest
import torch

from ..support import reference
from ..support.checks import assert_close, assert_gaps_untouched, assert_same_bits
from ..support.data import BF16, F16, F32, FLOATS, LAYOUTS
from ..support.formats import I8, I32, RANGES, U8, assert_equal, exact_product, integers, rounded

PAIRS = [
    *itertools.product(["int8", "uint8"], repeat=2),
    *itertools.product(["int4", "uint4"], repeat=2),
    ("int8", "int4"),
    ("uint4", "uint8"),
    ("binary", "binary"),
]
ALIKE = ["int8", "uint8", "int4", "binary"]
SIZES = [(1, 1, 1), (5, 37, 131), (16, 256, 512), (150, 264, 400), (0, 8, 8), (8, 0, 8), (3, 5, 0)]


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize(("a_format", "b_format"), PAIRS)
def test_sums_are_exact(gk, data, a_format, b_format, layout):
    for m, n, k in SIZES:
        a, b = integers(gk, data, (m, k), a_format), integers(gk, data, (n, k), b_format, layout)
        assert_equal(gk.gemm(a.operand, b.operand), exact_product(a.values, b.values, a_format))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", ALIKE)
def test_any_layout_and_leading_axes(gk, data, format, layout):
    a = integers(gk, data, (4, 3, 75), format, layout)
    b = integers(gk, data, (21, 75), format, layout)
    expected = exact_product(a.values, b.values, format)
    out = data.nans(expected.shape, I32, layout)
    assert gk.gemm(a.operand, b.operand, out=out) is out
    assert_equal(out, expected)
    assert_gaps_untouched(out)
    assert_equal(gk.gemm(a.operand, b.operand), expected)


@pytest.mark.parametrize("m", [3, 130])
@pytest.mark.parametrize(("a_format", "b_format"), PAIRS[:4])
def test_sums_beyond_fp32_keep_every_bit(gk, data, a_format, b_format, m):
    def near_the_ends(rows, format):
        ends = torch.tensor(RANGES[format])[torch.arange(rows) % 2 - 1, None]
        values = (ends + torch.randint(-3, 4, (rows, 16384))).clamp(*RANGES[format])
        return integers(gk, data, values.shape, format, values=values)

    a, b = near_the_ends(m, a_format), near_the_ends(8, b_format)
    expected = a.values @ b.values.T
    assert (expected.float().long() != expected).any()
    assert_equal(gk.gemm(a.operand, b.operand), expected)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("a_format", "b_format", "k"),
    [("uint8", "uint8", 70_001), ("uint8", "int8", 70_000), ("int8", "int8", 140_000)],
)
def test_a_sum_beyond_int32_does_not_wrap(gk, data, a_format, b_format, k):
    def operands(shape, format):
        """With and without scales. Every other row has the largest magnitude throughout."""
        values = torch.randint(4, shape)
        values[..., ::2, :] = max(RANGES[format], key=abs)
        scaled = integers(gk, data, shape, format, block=(1, None), values=values)
        return scaled, integers(gk, data, shape, format, values=values)

    (a, bare_a), (b, bare_b) = operands((5, k), a_format), operands((3, k), b_format)
    sums = reference.gemm(bare_a.values, bare_b.values)
    assert sums.abs().max() > 2**31
    assert_equal(gk.gemm(bare_a.operand, bare_b.operand), rounded(sums, I32))
    assert_equal(gk.gemm(bare_a.operand, bare_b.operand, alpha=0.25), rounded(sums / 4, I32))
    result = gk.gemm(a.operand, b.operand, out_dtype=F32)
    assert_close(result, reference.gemm(a.values, b.values), 1e-6)
    stack = operands((2, 3, k), b_format)[0]
    result = gk.grouped_gemm(a.operand, stack.operand, data.indices([1, 4]), out_dtype=F32)
    assert_close(result, reference.grouped_gemm(a.values, stack.values, [1, 4]), 1e-6)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("alpha", "beta", "addend"),
    [
        (2**24 + 1, 0, 0),
        (1, 2**24 + 1, 3),
        (-(2**30) - 1, 1, 5),
        (2**52 + 1, -(2**52), 3),
    ],
)
def test_int32_factors_keep_every_bit(gk, data, alpha, beta, addend):
    total = addend if beta < 0 else 1
    a, b, c = (
        data.put(torch.tensor([[v]], dtype=t)) for v, t in [(total, I8), (1, I8), (addend, I32)]
    )
    assert gk.gemm(a, b, c=c, alpha=alpha, beta=beta).item() == alpha * total + beta * addend


@pytest.mark.memcheck
@pytest.mark.parametrize("alpha", [0.1, 1 + 2.0**-28])
def test_a_fraction_of_a_large_sum_is_rounded_once(gk, data, alpha):
    a = data.put(torch.full((1, 30_000), 255, dtype=U8))
    assert gk.gemm(a, a, alpha=alpha).item() == round(alpha * 255 * 255 * 30_000)


@pytest.mark.memcheck
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_an_activation_leaves_a_large_int32_as_it_is(gk, data, activation):
    one, bias = data.put(torch.ones(1, 1, dtype=I8)), data.indices([2**30])
    expected = 2**31 - 1 if activation == "relu2" else 2**30 + 1  # the square saturates
    assert gk.gemm(one, one, bias=bias, activation=activation).item() == expected


@pytest.mark.memcheck
def test_a_factor_that_float64_cannot_hold_is_refused(gk, data):
    one = data.put(torch.ones(1, 1, dtype=I8))
    with pytest.raises(ValueError, match="alpha is 9007199254740993, which float64 cannot hold"):
        gk.gemm(one, one, c=one, alpha=2**53 + 1, beta=-(2**53))


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("format", ALIKE)
def test_an_int32_epilogue_is_exact(gk, data, format, activation):
    a, b = (integers(gk, data, (rows, 200), format) for rows in (70, 40))
    bias, c = torch.randint(-(2**28), 2**28, [40]), torch.randint(-(2**28), 2**28, (70, 40))
    expected = 3 * exact_product(a.values, b.values, format) - 2 * c + bias
    out = data.put(c.int())
    terms = {"bias": data.put(bias.int()), "c": out, "alpha": 3, "beta": -2}
    gk.gemm(a.operand, b.operand, activation=activation, out=out, **terms)
    assert_equal(out, reference.ACTIVATIONS[activation](expected))


@pytest.mark.parametrize("n", [41, 144])
@pytest.mark.parametrize("m", [7, 140])
@pytest.mark.parametrize(("dtype", "alpha"), [(I8, 0.25), (U8, 0.5), (I32, 0.5), (I32, 2.0**23)])
def test_integer_results_round_to_even_and_saturate(gk, data, dtype, alpha, m, n):
    a, b = (integers(gk, data, (rows, 256), "int4") for rows in (m, n))
    bias, c = torch.randint(-9, 9, [n]), torch.randint(100, (m, n))
    unrounded = alpha * (a.values @ b.values.T).double() + c + bias
    expected = rounded(unrounded, dtype)
    assert (expected != unrounded).any()
    for bias_type in (F32, I32):
        terms = {"bias": data.put(bias.to(bias_type)), "c": data.put(c.to(dtype)), "alpha": alpha}
        assert_equal(gk.gemm(a.operand, b.operand, out_dtype=dtype, **terms), expected, dtype)
    plain = gk.gemm(a.operand, b.operand, out_dtype=dtype, alpha=alpha)
    assert_equal(plain, rounded(alpha * (a.values @ b.values.T).double(), dtype), dtype)


BLOCKS = {
    "rows and columns": ((1, None), (1, None)),
    "tensors": ((None, None), (None, None)),
    "rows alone": ((1, None), None),
    "columns alone": (None, (1, None)),
    "runs of rows": ((32, None), (128, None)),
    "1x128 by 128x128": ((1, 128), (128, 128)),
    "1x32 by 1x64": ((1, 32), (1, 64)),
    "rows by 1x128": ((1, None), (1, 128)),
    "elements": ((1, 1), (1, None)),
}


@pytest.mark.parametrize("m", [5, 150])
@pytest.mark.parametrize("blocks", BLOCKS)
@pytest.mark.parametrize(("a_format", "b_format"), [PAIRS[0], PAIRS[2], PAIRS[5]])
def test_scales(gk, data, a_format, b_format, blocks, m):
    a = integers(gk, data, (m, 300), a_format, block=BLOCKS[blocks][0])
    b = integers(gk, data, (264, 300), b_format, block=BLOCKS[blocks][1], scale_type=BF16)
    expected = reference.gemm(a.values, b.values)
    result = gk.gemm(a.operand, b.operand)
    assert result.dtype == BF16
    assert_close(result, expected)
    assert_close(gk.gemm(a.operand, b.operand, out_dtype=F32), expected, 1e-6)


@pytest.mark.parametrize("block", [(1, None), (1, 128)], ids=str)
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_the_full_epilogue(gk, data, activation, block):
    a, b = (integers(gk, data, (rows, 256), "int8", block=block) for rows in (70, 136))
    bias, c = torch.randn(136), torch.randn(70, 136).half()
    options = {"activation": activation, "alpha": 100.0, "beta": -0.5}
    expected = reference.gemm(a.values, b.values, bias=bias, c=c, **options)
    options |= {"bias": data.put(bias), "c": data.put(c)}
    for dtype in FLOATS:
        assert_close(gk.gemm(a.operand, b.operand, out_dtype=dtype, **options), expected)
    result = gk.gemm(a.operand, b.operand, out_dtype=I8, **options).cpu()
    assert result.max() == 127
    assert (result - expected.clamp(-128, 127)).abs().max() <= 0.501


@pytest.mark.parametrize(
    "ends", [[16, 16, 32], [0, 0, 0], [0, 150, 150], [16, 40, 141], [90, -5, 999]], ids=str
)
@pytest.mark.parametrize("format", ALIKE)
@pytest.mark.memcheck
def test_groups(gk, data, format, ends):
    a, b = integers(gk, data, (150, 139), format), integers(gk, data, (3, 40, 139), format)
    expected, start = torch.zeros(150, 40, dtype=torch.int64), 0
    for group, end in enumerate(ends):
        end = max(start, end)
        expected[start:end] = exact_product(a.values[start:end], b.values[group], format)
        start = end
    assert_equal(gk.grouped_gemm(a.operand, b.operand, data.indices(ends)), expected)


@pytest.mark.parametrize("block", [(1, None), (1, 64)], ids=str)
@pytest.mark.parametrize("format", ["int8", "uint4"])
def test_scaled_groups(gk, data, format, block):
    b = integers(gk, data, (3, 72, 200), format, "transposed", block)
    a = integers(gk, data, (150, 200), format, block=block)
    result = gk.grouped_gemm(a.operand, b.operand, data.indices([3, 3, 140]), out_dtype=F16)
    assert_close(result, reference.grouped_gemm(a.values, b.values, [3, 3, 140]))

    a, counts = integers(gk, data, (3, 20, 200), format, block=block), [20, 0, 7]
    used = torch.arange(20) < torch.tensor(counts)[:, None]
    result = gk.grouped_gemm(a.operand, b.operand, counts=data.indices(counts))
    assert_close(result, reference.gemm(a.values, b.values) * used[..., None])


@pytest.mark.parametrize("block", [(1, None), (1, 128)], ids=str)
def test_a_rows_bits_do_not_depend_on_the_batch(gk, data, block):
    values, scale = integers(gk, data, (300, 1024), "int8", block=block).operand
    b = integers(gk, data, (136, 1024), "int8", block=block).operand
    whole = gk.gemm((values, scale), b, out_dtype=F32, batch_invariant=True)
    for m in (1, 31, 32):
        part = gk.gemm((values[:m], scale[:m]), b, out_dtype=F32, batch_invariant=True)
        assert_same_bits(part, whole[:m])


@pytest.mark.parametrize(("n", "k"), [(576, 7168), (2880, 2880), (50257, 32)])
def test_awkward_sizes_of_real_layers(gk, data, n, k):
    a = integers(gk, data, (3, k), "int8", block=(1, 128))
    b = integers(gk, data, (n, k), "int8", block=(128, 128), scale_type=BF16)
    assert_close(gk.gemm(a.operand, b.operand), reference.gemm(a.values, b.values))
