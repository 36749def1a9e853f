"""The product whose groups lie along K."""

import itertools

import pytest
import torch

from ..support import reference
from ..support.checks import assert_close, assert_exact, assert_same_bits
from ..support.data import BF16, F16, F32, FLOATS, TUNED_BLOCKS
from ..support.reference import E4M3, E5M2


@pytest.fixture
def k_grouped_gemm(gk):
    return gk._gemm.k_grouped.k_grouped_gemm


def sums_by_group(a, b, block_ends):
    a, b = reference.real(a).cpu(), reference.real(b).cpu()
    ends = [128 * max(end, 0) for end in [0, *block_ends]]
    return torch.stack([a[:, i:j] @ b[:, i:j].T for i, j in itertools.pairwise(ends)])


@pytest.mark.memcheck
@pytest.mark.parametrize("ends", [[2, 2, 3, 5], [0, 0], [5], [4, -1, 2, 99]], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, E5M2, BF16, F16], ids=str)
def test_each_group_sums_its_own_blocks(k_grouped_gemm, data, ends, dtype):
    a, b = data.exact((136, 600), dtype=dtype), data.exact((77, 600), dtype=dtype)
    result = k_grouped_gemm(a, b, data.indices(ends), F32)
    assert_exact(result, sums_by_group(a, b, ends))


@pytest.mark.parametrize("blocks", TUNED_BLOCKS)
@pytest.mark.parametrize("out_dtype", FLOATS, ids=str)
def test_groups_along_k_add_to_c(k_grouped_gemm, data, blocks, out_dtype):
    a, b = (data.operand((264, 512), block) for block in TUNED_BLOCKS[blocks])
    c, ends = data.normal((3, 264, 264), out_dtype, 10), [1, 1, 4]
    result = k_grouped_gemm(a, b, data.indices(ends, torch.int64), out_dtype, c)
    assert_close(result, sums_by_group(a, b, ends) + c.cpu())
    assert_same_bits(result[1], c[1])


def test_groups_along_an_empty_k_are_zero(k_grouped_gemm, data):
    a, b = data.normal((5, 0)), data.normal((7, 0))
    result = k_grouped_gemm(a, b, data.indices([0, 3]), BF16)
    assert_exact(result, torch.zeros(2, 5, 7))


def test_bad_arguments_are_named(k_grouped_gemm, data):
    x = data.normal((8, 16))
    with pytest.raises(ValueError, match=r"\bb\b"):
        k_grouped_gemm(x, x[:, :8], data.indices([1]), BF16)
    with pytest.raises(ValueError, match=r"\bc\b"):
        k_grouped_gemm(x, x, data.indices([1]), BF16, c=x)
