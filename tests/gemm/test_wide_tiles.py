"""Large FP8 tiles: what their stores may touch, short K, and how their scales arrive."""

import pytest
import torch

from ..support import reference
from ..support.checks import expect
from ..support.data import BF16, F32
from .test_instances import assert_all_plans_give

pytestmark = pytest.mark.gpu


def unsplit_plans(gk, a, b, **options):
    plans = gk._tuning.candidates(a, b, **options)
    return [plan for plan in plans if "swapped" not in plan and "splits=1" in plan]


@pytest.mark.memcheck
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("k", [128, 256, 768])
@pytest.mark.parametrize("m", [40, 300, 448])
def test_short_tiles_follow_each_other_and_write_only_their_result(gk, data, m, k, has_bias):
    n = 808
    a, b = data.exact((m, k)), data.exact((n, k), (128, 128))
    a = a[0], a[1].mT.contiguous().mT
    bias = data.integers([n]) if has_bias else None
    expected = data.nans((m + 130, n + 144), BF16).view(torch.int16).fill_(-1).view(BF16)
    expected[65:-65, 72:-72] = data.put(expect(reference.gemm, a, b, bias=bias) + 0.0)
    with gk.configure(max_sms=2):
        assert_all_plans_give(
            gk,
            unsplit_plans(gk, a, b),
            lambda around: gk.gemm(a, b, bias=bias, out=around[65:-65, 72:-72]),
            expected,
        )


@pytest.mark.memcheck
@pytest.mark.parametrize("max_sms", [None, 3])
@pytest.mark.parametrize("block", [(128, 128), (1, None)], ids=str)
def test_masked_groups_leave_their_other_rows(gk, data, block, max_sms):
    counts = [0, 1, 64, 65, 128, 129, 200]
    a, b = data.exact((7, 200, 384), (1, block[1])), data.exact((7, 520, 384), block)
    expected = data.nans((7, 200, 520), BF16).view(torch.int16).fill_(-1).view(BF16)
    products = reference.real(a) @ reference.real(b).mT + 0.0
    for group, count in enumerate(counts):
        expected[group, :count] = data.put(products[group, :count])
    options = {"counts": data.indices(counts)}
    with gk.configure(max_sms=max_sms):
        plans = unsplit_plans(gk, a, b, **options)
        assert_all_plans_give(
            gk, plans, lambda out: gk.grouped_gemm(a, b, out=out, **options), expected
        )


@pytest.mark.memcheck
@pytest.mark.parametrize("max_sms", [None, 4])
@pytest.mark.parametrize("m", [260, 261])
@pytest.mark.parametrize(
    ("token_scales", "weight_scales"), [(F32, F32), (F32, BF16), (BF16, F32)], ids=str
)
def test_scales_of_each_type_and_alignment(gk, data, token_scales, weight_scales, m, max_sms):
    a = data.exact((m, 1408), scale_type=token_scales)
    a, b = (
        (a[0], a[1].mT.contiguous().mT),
        data.exact((584, 1408), (128, 128), scale_type=weight_scales),
    )
    expected = data.put((expect(reference.gemm, a, b) + 0.0).to(BF16))
    with gk.configure(max_sms=max_sms):
        plans = [plan for plan in gk._tuning.candidates(a, b) if "swapped" not in plan]
        assert_all_plans_give(gk, plans, lambda out: gk.gemm(a, b, out=out), expected)
