"""Tokens reach the first product as a sorted copy, by a gather, or, if there is one, as it is."""

import pytest
import torch

from ..support import reference
from ..support.checks import (
    MOE_TOLERANCE,
    assert_close,
    assert_same_bits,
    check_moe,
    need_hopper,
    our_kernels_of,
)
from ..support.data import BF16, F16
from .test_moe import biases


@pytest.mark.memcheck
@pytest.mark.parametrize("x_type", [BF16, F16], ids=str)
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("named", [[4, 0, 2], [3, 3, -1, 5, 1], [7, -2], [2] * 7], ids=str)
def test_one_token(gk, data, named, index_type, x_type):
    x, *experts, _, weights = data.layer(1, 400, 256, experts=5, top_k=1, x_type=x_type)
    ids = data.put(torch.tensor([named], dtype=index_type).repeat_interleave(2, 1))[:, ::2]
    is_stray = (ids < 0) | (ids >= 5)
    weights = (weights * data.normal(ids.shape).float()).masked_fill(is_stray, torch.nan)
    options = {**biases(data, 5, 400, 256), "batch_invariant": True}
    alone = check_moe(gk, x, *experts, ids, weights, **options)
    among_others = gk.moe(
        x.expand(3, -1), *experts, ids.expand(3, -1), weights.expand(3, -1), **options
    )
    assert_same_bits(alone, among_others[1:2])


@pytest.mark.gpu
def test_one_token_is_not_sorted(gk, data):
    need_hopper(gk, data)
    layer = data.layer(1, 2048, 768, experts=16, top_k=8)
    assert len(our_kernels_of(lambda: gk.moe(*layer))) == 3


def large_layer(data, hidden, inner, block):
    x, gate_up, down, ids, weights = data.layer(1100, hidden, inner, 24, top_k=8, block=block)
    ids[ids == 5] = 6
    ids[::7, 3] = -1
    ids[ids == 9] = data.put(torch.where(torch.rand(1100, 8) < 0.9, 24, 9).int())[ids == 9]
    return x, gate_up, down, ids, weights


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("has_biases", [False, True])
@pytest.mark.parametrize(
    ("hidden", "inner", "block"),
    [(1168, 384, (128, 128)), (1280, 320, (128, 128)), (1152, 128, (1, None))],
    ids=str,
)
def test_gathered_tokens_give_the_bits_of_sorted_ones(gk, data, hidden, inner, block, has_biases):
    x, gate_up, down, ids, weights = large_layer(data, hidden, inner, block)
    terms = biases(data, 24, hidden, inner) if has_biases else {}

    def layer(rows):
        return gk.moe(
            x[rows], gate_up, down, ids[rows], weights[rows], batch_invariant=True, **terms
        )

    in_parts = torch.cat([layer(slice(first, first + 100)) for first in range(0, 1100, 100)])
    expected = reference.moe(x[:16], gate_up, down, ids[:16], weights[:16], **terms)
    assert_close(in_parts[:16], expected, MOE_TOLERANCE)
    plans = gk._tuning.moe_plans(x, gate_up, down, ids, weights, batch_invariant=True)[1]
    for plan in ["auto", *(plan for plan in plans if "gated-128" in plan)]:
        with gk._tuning.forced(f"{plan};auto"), gk.configure(max_sms=20):
            assert_same_bits(layer(slice(None)), in_parts)


@pytest.mark.gpu
def test_many_tokens_of_narrow_experts_are_not_copied(gk, data):
    need_hopper(gk, data)
    layer = large_layer(data, 1168, 256, (128, 128))
    assert not [name for name in our_kernels_of(lambda: gk.moe(*layer)) if "scatter" in name]
