"""Every integer kernel, under every plan that the planner could pick for it."""

import pytest
import torch

from ..support import reference
from ..support.data import BF16, F32
from ..support.formats import I8, I32, integers, rounded
from .test_instances import K, N, assert_all_plans_give

pytestmark = pytest.mark.gpu


def assert_every_plan_gives(gk, data, a, b, expected, **options):
    multiply = gk.grouped_gemm if "offsets" in options else gk.gemm
    plans = gk._tuning.candidates(a, b, out_dtype=expected.dtype, **options)
    assert all("i8" in plan or "u8" in plan for plan in plans)
    assert_all_plans_give(
        gk, plans, lambda out: multiply(a, b, out=out, **options), data.put(expected)
    )


@pytest.mark.parametrize("max_sms", [None, 2], ids=["one tile a block", "many tiles a block"])
@pytest.mark.parametrize(("m", "n"), [(5, N), (333, N), (333, N + 1)])
@pytest.mark.parametrize("b_format", ["int8", "uint8"])
@pytest.mark.parametrize("a_format", ["int8", "uint8"])
def test_exact_sums(gk, data, a_format, b_format, m, n, max_sms):
    a, b = integers(gk, data, (m, K), a_format), integers(gk, data, (n, K), b_format)
    sums = reference.gemm(a.values, b.values)
    with gk.configure(max_sms=max_sms):
        assert_every_plan_gives(gk, data, a.operand, b.operand, sums.to(I32))


@pytest.mark.parametrize("max_sms", [None, 2])
@pytest.mark.parametrize("m", [5, 333])
@pytest.mark.parametrize("block", [(1, None), (1, 64)], ids=str)
def test_scaled_sums(gk, data, block, m, max_sms):
    a, b = data.exact((m, K), block, I8), data.exact((N, K), block, I8)
    stack, ends = data.exact((3, N, K), block, I8), [1, m - 2, m]
    bias = data.integers([N])
    on_cpu = [tuple(map(torch.Tensor.cpu, operand)) for operand in (a, b, stack)]
    sums = reference.gemm(*on_cpu[:2], bias=bias.cpu()) + 0.0
    grouped = reference.grouped_gemm(on_cpu[0], on_cpu[2], ends) + 0.0
    with gk.configure(max_sms=max_sms):
        for expected in (sums.to(BF16), sums.to(F32), rounded(sums, I8).to(I8)):
            assert_every_plan_gives(gk, data, a, b, expected, bias=bias)
        assert_every_plan_gives(gk, data, a, stack, grouped.to(BF16), offsets=data.indices(ends))
