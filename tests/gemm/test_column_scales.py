"""Products with a scale for each element along K, as a transposed `quantize` result has."""

import pytest

from ..support import reference
from ..support.checks import assert_exact, assert_same_bits, check_gemm, check_moe, expect
from ..support.data import F32

BLOCKS = [((128, 1), (128, 128)), ((1, 128), (128, 1)), ((1, 1), (None, 1))]


@pytest.mark.parametrize(("a_block", "b_block"), BLOCKS, ids=str)
@pytest.mark.parametrize("m", [5, 150])
def test_each_column_uses_its_own_scale(gk, data, a_block, b_block, m):
    a, b = data.exact((m, 200), a_block), data.exact((136, 200), b_block)
    check_gemm(gk, data, a, b, F32)
    check_gemm(gk, data, a, b, bias=data.integers([136]), activation="relu")


def test_groups_use_them_too(gk, data):
    a, b = data.exact((90, 200), (1, 1)), data.exact((3, 72, 200), (128, 1))
    result = gk.grouped_gemm(a, b, data.indices([2, 2, 75]), out_dtype=F32)
    assert_exact(result, expect(reference.grouped_gemm, a, b, [2, 2, 75]))


def test_a_row_does_not_depend_on_the_others(gk, data):
    a, b = data.operand((70, 200), (1, 1)), data.weight((72, 200))
    whole = gk.gemm(a, b, out_dtype=F32, batch_invariant=True)
    row = tuple(part[37:38] for part in a)
    assert_same_bits(gk.gemm(row, b, out_dtype=F32, batch_invariant=True), whole[37:38])


@pytest.mark.parametrize(("first", "second"), [(1, 1), (1, 128), (128, 1)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_experts_use_them_too(gk, data, first, second, interleaved):
    x, gate_up, _, *routing = data.layer(40, 200, 150, experts=3, top_k=2, block=(128, first))
    down = data.weight((3, 200, 150), (128, second))
    check_moe(gk, x, gate_up, down, *routing, interleaved=interleaved)
