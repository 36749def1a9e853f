"""`gemm` on scaled operands: accuracy, sizes, scales and layouts."""

import random
from functools import partial

import pytest
import torch

from ..support import reference
from ..support.checks import (
    POSITIVE_TOLERANCE,
    assert_close,
    assert_exact,
    assert_same_bits,
    check_gemm,
    expect,
)
from ..support.data import (
    ALL_BLOCKS,
    BF16,
    F16,
    F32,
    FLOATS,
    LAYOUTS,
    SCALE_TYPES,
    TUNED_BLOCKS,
    ragged_size,
    random_operand,
)
from ..support.reference import E4M3, E5M2

check_exact = partial(check_gemm, compare=assert_exact)


def test_the_result_is_a_fresh_bf16_tensor(gk, data):
    a, b = data.operand((33, 384)), data.weight((200, 384))
    result = gk.gemm(gk.Quantized(*a), list(b))
    assert result.dtype == BF16 and result.is_contiguous() and result.device == a[0].device
    assert_close(result, expect(reference.gemm, a, b))


@pytest.mark.parametrize("blocks", ALL_BLOCKS)
@pytest.mark.parametrize(("m", "k"), [(7, 128), (7, 16384), (150, 1024)])
def test_accuracy_at_any_k(gk, data, blocks, m, k):
    a_block, b_block = ALL_BLOCKS[blocks]
    a, b = data.operand((m, k), a_block), data.weight((264, k), b_block)
    for out_dtype in FLOATS:
        check_gemm(gk, data, a, b, out_dtype)


@pytest.mark.parametrize("blocks", ALL_BLOCKS)
@pytest.mark.parametrize("m", [4, 130])
def test_a_long_sum_of_positive_operands(gk, data, blocks, m):
    a_block, b_block = ALL_BLOCKS[blocks]
    a = data.operand((m, 16384), a_block, positive=True)
    b = data.weight((64, 16384), b_block, positive=True)
    check_gemm(gk, data, a, b, F32, compare=partial(assert_close, tolerance=POSITIVE_TOLERANCE))


@pytest.mark.parametrize("types", [(E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)], ids=str)
@pytest.mark.parametrize("m", [5, 150])
def test_e5m2_on_either_side(gk, data, types, m):
    a, b = data.operand((m, 640), dtype=types[0]), data.weight((264, 640), dtype=types[1])
    check_gemm(gk, data, a, b, F32)


@pytest.mark.parametrize("m", [1, 2, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 513])
@pytest.mark.parametrize("blocks", TUNED_BLOCKS)
def test_row_counts_beside_the_edges_of_tiles(gk, data, m, blocks):
    a_block, b_block = TUNED_BLOCKS[blocks]
    check_exact(gk, data, data.exact((m, 640), a_block), data.exact((328, 640), b_block))


@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.parametrize(
    ("n", "k"), [(576, 7168), (2880, 2880), (256, 704), (50257, 128), (130, 1), (1, 384)]
)
def test_awkward_layer_sizes(gk, data, m, n, k):
    check_exact(gk, data, data.exact((m, k)), data.exact((n, k), (128, 128)))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 48, 128, 300, 512, 2500, 4096])
@pytest.mark.parametrize(("n", "k"), [(2112, 7168), (576, 7168), (24576, 1536), (3584, 18944)])
def test_layers_of_real_models(gk, data, m, n, k):
    check_gemm(gk, data, gk.quantize(data.normal((m, k))), data.big_weight((n, k)))


def test_the_last_partial_block_has_its_own_scales(gk, data):
    a, (values, scale) = data.exact((3, 7168)), data.exact((576, 7168), (128, 128))
    assert scale.shape == (5, 56)
    scale[4] = 0
    result = check_exact(gk, data, a, (values, scale), F32)
    assert (result[:, 512:] == 0).all() and (result[:, 511] != 0).any()


@pytest.mark.memcheck
@pytest.mark.parametrize("blocks", [*TUNED_BLOCKS, "1x32 by 1x32"])
@pytest.mark.parametrize(("m", "n", "k"), [(257, 136, 272), (3, 200, 2064), (67, 131, 129)])
def test_ragged_shapes(gk, data, blocks, m, n, k):
    a_block, b_block = ALL_BLOCKS[blocks]
    a, b = data.exact((m, k), a_block), data.exact((n, k), b_block)
    check_exact(gk, data, a, b)
    a = a[0], data.put(a[1], "transposed")
    check_exact(gk, data, a, b, F32, bias=data.integers([n]), c=data.integers((m, n), F32))


@pytest.mark.parametrize(("m", "n"), [(0, 256), (5, 0), (0, 0)])
def test_no_rows_or_no_columns(gk, data, m, n):
    result = gk.gemm(data.exact((m, 256)), data.exact((n, 256), (128, 128)))
    assert (result.shape, result.dtype) == ((m, n), BF16)


@pytest.mark.parametrize("dtype", [E4M3, BF16, F32], ids=str)
def test_an_empty_sum_gives_zeros_plus_bias(gk, data, dtype):
    a, b = data.exact((5, 0), dtype=dtype), data.exact((130, 0), (128, 128), dtype)
    assert (check_exact(gk, data, a, b) == 0).all()
    check_exact(gk, data, a, b, bias=data.integers([130]))
    check_exact(gk, data, a, b, c=data.integers((5, 130)), beta=2.0, activation="relu")


@pytest.mark.parametrize("block", [(1, 128), (1, None), (32, 128), (None, None)], ids=str)
@pytest.mark.parametrize("leading", [(2, 40), (3, 2, 5), (4, 1), (2, 0)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "misaligned"])
def test_leading_axes(gk, data, block, leading, layout):
    a, b = data.put(data.exact((*leading, 256), block), layout), data.exact((72, 256), (128, 128))
    check_exact(gk, data, a, b, layout=layout, c=data.integers((*leading, 72)))


def test_a_vector(gk, data):
    (values, scale), b = data.exact((1, 384)), data.exact((72, 384), (128, 128))
    check_exact(gk, data, (values[0], scale[0]), b)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_a_single_scale_has_any_rank(gk, data, shape):
    a, b = data.exact((9, 256), (None, None)), data.exact((72, 256), (None, None))
    check_exact(gk, data, (a[0], a[1].view(shape)), (b[0], b[1].view(shape)))


@pytest.mark.parametrize("scale_type", SCALE_TYPES[1:], ids=str)
@pytest.mark.parametrize("m", [5, 150])
def test_narrow_scales_act_as_the_same_scales_in_fp32(gk, data, scale_type, m):
    a, b = data.operand((m, 640), spread=100), data.operand((264, 640), (128, 128), spread=100)
    a, b = ((values, data.put(scale.cpu().to(scale_type))) for values, scale in (a, b))
    wide = [(values, data.put(scale.cpu().float())) for values, scale in (a, b)]
    expected = check_gemm(gk, data, *wide, F32, batch_invariant=True)
    assert_same_bits(gk.gemm(a, b, out_dtype=F32, batch_invariant=True), expected)
    check_gemm(gk, data, wide[0], b, F32)


@pytest.mark.parametrize("m", [5, 150])
def test_scales_are_never_rounded(gk, data, m):
    scale = data.put(1 + torch.rand(m, 1))
    ones = data.put(torch.eye(128).to(E4M3))
    a = data.put(torch.ones(m, 128).to(E4M3)), scale
    result = gk.gemm(a, (ones, data.put(torch.ones(1, 1))), out_dtype=F32)
    assert_same_bits(result, scale.expand(m, 128))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("which", ["a", "a's scale", "b", "b's scale", "out"])
@pytest.mark.parametrize("m", [7, 140])
def test_each_tensor_in_each_layout(gk, data, layout, which, m):
    def laid_out(name, tensor):
        return data.put(tensor, layout) if name == which else tensor

    a, b = data.exact((m, 384)), data.exact((264, 384), (128, 128))
    a = laid_out("a", a[0]), laid_out("a's scale", a[1])
    b = laid_out("b", b[0]), laid_out("b's scale", b[1])
    check_exact(gk, data, a, b, layout=layout if which == "out" else "contiguous")


def test_the_first_columns_of_a_wider_tensor(gk, data):
    (values, scale), b = data.operand((7, 576)), data.weight((200, 512))
    a = values[:, :512], scale[:, :4]
    assert_same_bits(check_gemm(gk, data, a, b), gk.gemm(data.put(a), b))


def test_a_row_major_k_by_n_weight(gk, data):
    a, (values, scale) = data.operand((40, 384)), data.weight((384, 200))
    b = values.t(), scale.t()
    assert_same_bits(check_gemm(gk, data, a, b), gk.gemm(a, data.put(b)))


@pytest.mark.parametrize("m", [7, 140])
def test_expanded_views(gk, data, m):
    a, b = data.exact((m, 384)), data.exact((264, 384), (128, 128))
    check_exact(gk, data, tuple(part[:1].expand_as(part) for part in a), b)
    check_exact(gk, data, a, tuple(part[:1].expand_as(part) for part in b))
    check_exact(gk, data, tuple(part[:, :1].expand_as(part) for part in a), b)
    check_exact(gk, data, a, b, c=data.integers((1, 264)).expand(m, 264))
    check_exact(gk, data, a, b, bias=data.integers([1]).expand(264))


@pytest.mark.parametrize("m", [5, 150])
def test_activation_scales_from_quantize_or_row_major(gk, data, m):
    a, b = gk.quantize(data.normal((m, 640))), data.weight((264, 640))
    assert_same_bits(check_gemm(gk, data, a, b), gk.gemm((a.data, a.scale.contiguous()), b))


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("blocks", ["1x128 by 128x128", "per row"])
@pytest.mark.parametrize("m", [5, 150])
def test_a_row_that_is_not_finite_spoils_no_other(gk, data, fault, blocks, m):
    a_block, b_block = TUNED_BLOCKS[blocks]
    x, b = data.normal((m, 400)), data.weight((200, 400), b_block)
    clean = gk.gemm(gk.quantize(x, block=a_block), b)
    x[3, 0] = fault  # just past the end of the row before
    result = gk.gemm(gk.quantize(x, block=a_block), b)
    assert not result[3].isfinite().any()
    assert_same_bits((result[:3], result[4:]), (clean[:3], clean[4:]))


def test_inputs_are_left_as_they_were(gk, data):
    inputs = data.exact((9, 200)), data.exact((72, 200), (128, 128))
    c, bias = data.integers((9, 72)), data.integers([72])
    before = data.put((*inputs, c, bias))
    check_exact(gk, data, *inputs, c=c, bias=bias)
    assert_same_bits((*inputs, c, bias), before)


@pytest.mark.parametrize("seed", range(160))
def test_any_shape_layout_scale_and_type(gk, data, seed):
    rng = random.Random(seed)
    m, n, k = ragged_size(rng, 300), ragged_size(rng, 400), ragged_size(rng, 900)
    types = rng.choice([(E4M3, E4M3)] * 5 + [(E5M2, E4M3), (E4M3, E5M2), (E5M2, E5M2)])
    if seed % 4 == 0:
        types = [rng.choice(FLOATS)] * 2
    a, b = random_operand(data, rng, (m, k), types[0]), random_operand(data, rng, (n, k), types[1])
    out_dtype = rng.choice([BF16, BF16, F16, F32, E4M3, E5M2])
    options = {
        "bias": data.put(data.integers([n], rng.choice(FLOATS)), rng.choice(LAYOUTS)),
        "c": data.put(data.integers((m, n), rng.choice(FLOATS)), rng.choice(LAYOUTS)),
        "alpha": rng.choice([0.5, -1.0]),
        "beta": rng.choice([0.0, -2.0]),
        "activation": "relu",
        "batch_invariant": types[0] != F32,
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.35}
    check_exact(gk, data, a, b, out_dtype, layout=rng.choice(LAYOUTS), **options)
