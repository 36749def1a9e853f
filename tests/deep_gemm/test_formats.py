"""Packed scales and FP4, against float64."""

import pytest
import torch

from ..support.checks import assert_exact, assert_same_bits, assert_untouched
from ..support.data import BF16, F32
from .calls import LAYOUTS, real, transposed

LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
VALUES = torch.cat([LEVELS, -LEVELS])


def words_of(scale):
    """In DeepGEMM's layout, with NaN in the bytes that no block uses."""
    exponents = scale.cpu().log2().long() + 127
    exponents = torch.nn.functional.pad(exponents, (0, -scale.shape[-1] % 4), value=255)
    words = (exponents.unflatten(-1, (-1, 4)) << torch.tensor([0, 8, 16, 24])).sum(-1)
    return words.int().mT.contiguous().mT.to(scale.device)


def with_words(operand):
    return operand[0], words_of(operand[1])


def fp4(data, shape, block=32, along_k=True):
    """An exact operand, and its values."""
    codes = torch.randint(16, shape)
    scale = 2.0 ** torch.randint(-2, 2, (*shape[:-1], -(-shape[-1] // block)))
    values = VALUES[codes] * scale.repeat_interleave(block, -1)[..., : shape[-1]]
    codes = codes if along_k else codes.mT
    pairs = data.put((codes[..., ::2] + 16 * codes[..., 1::2]).byte().view(torch.int8))
    return (pairs if along_k else pairs.mT, data.put(scale)), values


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("k, block", [(128, 128), (700, 128), (300, 32)])
def test_packed_scales(ours, data, layout, k, block):
    a, b = data.exact((9, k), (1, block)), data.exact((40, k), (1, block))
    d, expected = data.nans((9, 40), F32), real(a) @ real(b).T
    a, b = with_words(a), with_words(b)
    a, b = transposed(a) if layout[0] == "t" else a, transposed(b) if layout[1] == "n" else b
    getattr(ours, "fp8_gemm_" + layout)(a, b, d, recipe=None if block == 128 else (1, 1, block))
    assert_exact(d, expected)


def test_packed_scales_in_groups_and_heads(ours, data):
    a, b = data.exact((2, 128, 640)), data.exact((2, 24, 640))
    expected, d = real(a) @ real(b).mT, data.nans((2, 128, 24), F32)
    a, b = with_words(a), with_words(b)
    ours.m_grouped_fp8_gemm_nt_masked(a, b, d, data.indices([128, 128]), 128)
    assert_exact(d, expected)
    rows, groups = tuple(x.flatten(0, 1) for x in a), data.indices([0] * 128 + [1] * 128)
    ours.m_grouped_fp8_gemm_nt_contiguous(rows, b, d.zero_().flatten(0, 1), groups)
    assert_exact(d, expected)
    by_token = tuple(x.transpose(0, 1) for x in a)
    ours.fp8_einsum("bhr,hdr->bhd", by_token, b, d.zero_().transpose(0, 1), recipe=(1, 1, 128))
    assert_exact(d, expected)


def test_packed_scales_keep_their_values_in_the_required_layout(ours, data):
    words = words_of(data.exact((7, 640))[1]).contiguous()
    result = ours.transform_sf_into_required_layout(words, 7, 640, (1, 128))
    assert result.stride() == (1, 8) and torch.equal(result, words)
    with pytest.raises(ValueError, match=r"^sf is packed"):
        ours.transform_sf_into_required_layout(words, 7, 640, (1, 32))


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp8_by_fp4(ours, data, layout, packs):
    a, (b, weights) = data.exact((9, 320)), fp4(data, (40, 320), along_k=layout[1] == "t")
    c = data.integers((9, 40), F32)
    d, expected = data.nans((9, 40), F32), real(a) @ weights.T + real(c)
    a, b = (with_words(a), with_words(b)) if packs else (a, b)
    a, b = transposed(a) if layout[0] == "t" else a, transposed(b) if layout[1] == "n" else b
    getattr(ours, "fp8_fp4_gemm_" + layout)(a, b, d, c, recipe_a=(1, 128), recipe_b=(1, 32))
    assert_exact(d, expected)


def test_fp4_on_the_left(ours, data):
    (a, left), (b, right) = fp4(data, (9, 256), 128), fp4(data, (40, 256))
    d, eight = data.nans((9, 40), F32), data.exact((40, 256), (128, 128))
    ours.fp8_fp4_gemm_nt(a, b, d)
    assert_exact(d, left @ right.T)
    ours.fp8_fp4_gemm_nt(a, eight, d)
    assert_exact(d, left @ real(eight).T)


@pytest.mark.parametrize("runs", [[2, -1, 0, 2], [-1] * 4, [1, 3, 1, 0]], ids=str)
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_fp4_experts_in_any_order(ours, data, runs, layout):
    a, (b, weights) = data.exact((400, 128)), fp4(data, (3, 32, 128), along_k=layout == "nt")
    of_row = torch.tensor(runs).repeat_interleave(128)[:400]
    used, d = (of_row >= 0) & (of_row < 3), data.nans((400, 32), BF16)
    multiply = getattr(ours, f"m_grouped_fp8_fp4_gemm_{layout}_contiguous")
    multiply(a, b if layout == "nt" else transposed(b), d, data.put(of_row.int()))
    assert_exact(d.cpu()[used], (real(a) @ weights.mT)[of_row[used], used.nonzero()[:, 0]])
    assert_untouched(d.cpu()[~used])


def test_fp4_experts_that_are_masked_or_summed_up(ours, data):
    a, (b, weights) = data.exact((2, 128, 128)), fp4(data, (2, 32, 128))
    expected, d = real(a) @ weights.mT, data.nans((2, 128, 32), F32)
    ours.m_grouped_fp8_fp4_gemm_nt_masked(a, b, d, data.indices([5, 128]), 64)
    assert_exact(d[1], expected[1])
    assert_exact(d[0, :5], expected[0, :5])
    assert_untouched(d[0, 5:])
    rows, ends = tuple(x.flatten(0, 1) for x in a), data.indices([5, 256])
    ours.m_grouped_fp8_fp4_gemm_nt_contiguous(
        rows, b, d.zero_().flatten(0, 1), ends, use_psum_layout=True
    )
    assert_exact(d, expected)


@pytest.mark.parametrize("use_ue8m0, packs", [(False, False), (True, False), (True, True)])
def test_the_cast_to_fp4_takes_the_nearest_level(ours, data, use_ue8m0, packs):
    x = data.normal((6, 70), F32)
    amax = torch.stack([part.abs().amax(1) for part in x.cpu().split(32, 1)], 1).double()
    scale = 2 ** (amax / 6).log2().ceil() if use_ue8m0 else amax / 6
    scale = scale.repeat_interleave(32, 1)[:, :70]
    nearest = VALUES[((x.cpu() / scale)[..., None] - VALUES).abs().argmin(-1)] * scale
    codes, sf = ours.per_token_cast_to_fp4(x, use_ue8m0, 32, packs)
    assert (codes.dtype, codes.shape, sf.shape) == (torch.int8, (6, 35), (6, 1 if packs else 3))
    result = ours.cast_back_from_fp4(codes, sf, 32, packs)
    torch.testing.assert_close(result.cpu(), nearest.float(), rtol=1e-6, atol=0)


def test_a_tie_in_the_cast_to_fp4_goes_to_the_smaller_magnitude(ours, data):
    x = data.put(torch.tensor([[6, -0.25, 0.75, 1.25, -1.75, 2.5, 3.5, 5]]))
    codes, _ = ours.per_token_cast_to_fp4(x, True)
    assert codes.view(torch.uint8).tolist() == [[0x07, 0x21, 0x4B, 0x65]]


def test_transposing_fp4(ours, data):
    (codes, _), _ = fp4(data, (6, 10))
    ones = data.put(torch.ones(10, 1))
    result = ours.cast_back_from_fp4(ours.transpose_packed_fp4(codes), ones)
    assert_same_bits(result, ours.cast_back_from_fp4(codes, ones[:6]).T.contiguous())


@pytest.mark.compile
def test_a_compiled_product_of_fp4_with_packed_scales(ours, data):
    torch.compiler.reset()
    a, (b, weights) = data.exact((128, 128)), fp4(data, (2, 32, 128))
    d = data.nans((128, 32), F32)

    def multiply(*given):
        ours.m_grouped_fp8_fp4_gemm_nt_contiguous(*given, recipe_a=(1, 128), recipe_b=(1, 32))

    compiled = torch.compile(multiply, fullgraph=True, backend="aot_eager")
    compiled(with_words(a), with_words(b), d, data.indices([1] * 128))
    assert_exact(d, real(a) @ weights[1].T)
