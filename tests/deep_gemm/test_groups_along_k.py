"""Groups along K with sizes on the device or packed scales, and the `legacy` products."""

import pytest
import torch

from ..support.checks import assert_exact, assert_same_bits, assert_untouched
from ..support.data import BF16, F32, bits
from ..support.reference import E4M3
from .calls import real
from .test_formats import words_of

SIZES = [200, 0, 33, 530]
M, N = 24, 40


def grouped_along_k(data, rows, sizes, alignment, block, dtype):
    """`[K, rows]` with NaN in its gaps, each group's scales, its values, and where it ends."""
    groups = [data.exact((rows, k), (1, block), dtype) for k in sizes]
    values, ends = data.nans((sum(k + -k % alignment for k in sizes), rows), dtype), [0]
    for group, k in zip(groups, sizes, strict=True):
        ends.append(ends[-1] + -ends[-1] % alignment + k)
        bits(values)[ends[-1] - k : ends[-1]] = bits(group if dtype == BF16 else group[0]).T
    scales = [] if dtype == BF16 else [group[1] for group in groups if group[0].numel()]
    reals = [
        real(g) if k else torch.zeros(rows, 0).double() for g, k in zip(groups, sizes, strict=True)
    ]
    return values, scales, reals, data.indices(ends[1:])


def problem(data, sizes, alignment, block=128, dtype=E4M3, packs=False):
    sides = [grouped_along_k(data, rows, sizes, alignment, block, dtype) for rows in (M, N)]
    c = data.integers((len(sizes), M, N), F32)
    pairs = zip(sides[0][2], sides[1][2], strict=True)
    expected = torch.stack([left @ right.T for left, right in pairs]) + real(c)
    a, b = (
        (values, torch.cat([(words_of(s) if packs else s).T for s in scales])) if scales else values
        for values, scales, _, _ in sides
    )
    return a, b, c, sides[0][3], expected


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("block, alignment", [(128, 128), (128, 160), (32, 32), (32, 224)])
def test_fp8_groups_by_their_ends(ours, data, block, alignment, packs):
    ours.set_mk_alignment_for_contiguous_layout(alignment)
    a, b, d, ends, expected = problem(data, SIZES, alignment, block, packs=packs)
    ours.k_grouped_fp8_gemm_tn_contiguous(
        a, b, d, None, ends, d, (1, 1, block), use_psum_layout=True
    )
    assert_exact(d, expected)


@pytest.mark.parametrize("ks", [None, [], [256, 0, 128, 640]], ids=str)
def test_bf16_groups_by_their_ends(ours, data, ks):
    a, b, c, ends, expected = problem(data, SIZES, 128, dtype=BF16)
    d = data.nans(c.shape, F32)
    ours.k_grouped_bf16_gemm_tn_contiguous(a, b, d, ks, ends, c, use_psum_layout=True)
    assert_exact(d, expected)


@pytest.mark.memcheck
def test_wrong_ends_are_clamped(ours, data):
    a, b, d = data.integers((256, M)), data.integers((256, N)), data.nans((4, M, N), F32)
    ends = data.indices([-5, 100, 7, 2**31 - 1])
    ours.k_grouped_bf16_gemm_tn_contiguous(a, b, d, None, ends, use_psum_layout=True)
    spans = [slice(0), slice(100), slice(0), slice(128, 256)]
    assert_exact(d, torch.stack([real(a)[span].T @ real(b)[span] for span in spans]))


def test_packed_scales_with_sizes_on_the_host(ours, data):
    ks = [256, 0, 128, 640]
    a, b, d, _, expected = problem(data, ks, 128, packs=True)
    ours.k_grouped_fp8_gemm_tn_contiguous(a, b, d, ks, data.indices(ks), d)
    assert_exact(d, expected)


@pytest.mark.parametrize("psum, ks", [(False, SIZES), (True, SIZES), (True, None)], ids=str)
def test_packing_the_scales_of_groups(ours, data, psum, ks):
    _, scales, _, ends = grouped_along_k(data, M, SIZES, 160, 32, E4M3)
    sf, layout = torch.cat([scale.T for scale in scales]), ends if psum else data.indices(SIZES)
    pack = ours.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    expected = torch.cat([ours.get_mn_major_tma_aligned_packed_ue8m0_tensor(s).T for s in scales])
    result = pack(sf, layout, ks, 32, 160, psum)
    assert_same_bits(result if ks else result[: len(expected)], expected)


@pytest.mark.compile
def test_compiled_groups_by_their_ends(ours, data):
    torch.compiler.reset()
    a, b, d, ends, expected = problem(data, SIZES, 128)

    def multiply(a, b, d, ends):
        ours.k_grouped_fp8_gemm_tn_contiguous(a, b, d, None, ends, d, use_psum_layout=True)

    torch.compile(multiply, fullgraph=True, backend="aot_eager")(a, b, d, ends)
    assert_exact(d, expected)


def test_bad_arguments_beside_ends_are_named(ours, data):
    a, b, c, ends, _ = problem(data, SIZES, 128)
    d = data.nans(c.shape, F32)
    for error, word, given in [
        (TypeError, "grouped_layout", (a, b, d, None, None)),
        (ValueError, "grouped_layout", (a, b, d, None, ends[:2])),
        (ValueError, "b", (a, (b[0][:5], b[1]), d, None, ends)),
        (ValueError, r"b\.scale", (a, (b[0], a[1]), d, None, ends)),
        (ValueError, "d", (a, b, d[:, :5], None, ends)),
    ]:
        with pytest.raises(error, match=rf"^{word} "):
            ours.k_grouped_fp8_gemm_tn_contiguous(*given, use_psum_layout=True)
    assert_untouched(d)


def test_the_einsum_over_tokens(ours, data):
    a, b, d = data.exact((2, M, 256)), data.exact((2, N, 256)), data.integers((2, M, N), F32)
    expected = real(a) @ real(b).mT + real(d)
    a, b = (data.put(tuple(part.permute(2, 0, 1) for part in pair)) for pair in (a, b))
    ours.fp8_einsum("bhd,bhr->hdr", a, b, d, d, recipe=(1, 1, 128))
    assert_exact(d, expected)


def rows_or_zeros(x, rows):
    return real(x)[rows] * (rows >= 0)[:, None]


@pytest.mark.parametrize("acc", [False, True])
@pytest.mark.parametrize("side", ["a", "b"])
def test_legacy_groups_along_k(ours, data, side, acc):
    rows, starts, ends = torch.randint(-1, 50, (384,)), [256, 0, 200], [384, 150, 200]
    a, b = (
        data.integers((50 if side == "a" else 384, M)),
        data.integers((384 if side == "a" else 50, N)),
    )
    left = rows_or_zeros(a, rows) if side == "a" else real(a)
    right = rows_or_zeros(b, rows) if side == "b" else real(b)
    d = data.integers((3, M, N), F32)
    sums = [left[i:j].T @ right[i:j] for i, j in zip(starts, ends, strict=True)]
    expected = torch.stack(sums) + acc * real(d)
    multiply = getattr(ours.legacy, f"{side}_fused_k_grouped_bf16_gemm_tn_contiguous_tl")
    multiply(a, b, d, (data.put(rows.int()), data.indices(starts), data.indices(ends)), acc)
    assert_exact(d, expected)


@pytest.mark.parametrize("prefix", ["", "a_fused_"])
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_legacy_groups_of_rows(ours, data, prefix, layout):
    groups = torch.tensor([1, -1, 0]).repeat_interleave(128)
    rows = torch.randint(-1, 384, (384,)) if prefix else torch.arange(384)
    a, b, d = data.integers((384, 64)), data.integers((2, N, 64)), data.nans((384, N), BF16)
    expected = (rows_or_zeros(a, rows) @ real(b).mT)[groups, torch.arange(384)]
    mappings = data.put((groups.int(), rows.int()))
    multiply = getattr(ours.legacy, f"{prefix}m_grouped_bf16_gemm_{layout}_contiguous_tl")
    multiply(a, b if layout == "nt" else b.mT, d, mappings if prefix else mappings[0])
    assert_exact(d, expected * (groups >= 0)[:, None])
