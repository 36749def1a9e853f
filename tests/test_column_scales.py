"""Products with a scale for each element along K, as a transposed `quantize` result has."""

import pytest

from .checks import check_gemm
from .data import F32

BLOCKS = [((128, 1), (128, 128)), ((1, 128), (128, 1)), ((1, 1), (None, 1))]


@pytest.mark.parametrize(("a_block", "b_block"), BLOCKS, ids=str)
@pytest.mark.parametrize("m", [5, 150])
def test_each_column_uses_its_own_scale(gk, data, a_block, b_block, m):
    a, b = data.exact((m, 200), a_block), data.exact((136, 200), b_block)
    check_gemm(gk, data, a, b, F32)
    check_gemm(gk, data, a, b, bias=data.integers([136]), activation="relu")


@pytest.mark.gpu
def test_cuda_refuses_them_with_groups_or_batch_invariance(gk, data):
    a = data.exact((5, 200), (1, 1))
    with pytest.raises(NotImplementedError, match="along K"):
        gk.gemm(a, data.exact((72, 200)), batch_invariant=True)
    with pytest.raises(NotImplementedError, match="along K"):
        gk.grouped_gemm(a, data.exact((2, 72, 200)), data.indices([2, 5]))
