"""`verify_draft` gives the target's distribution, whatever the draft's."""

import math

import pytest
import torch
import torch.nn.functional as F

from ..support.checks import assert_same_bits
from ..support.data import FLOATS, LAYOUTS
from .support import DRAWS, assert_distributed


def test_each_token_follows_the_target(gk, data):
    draft, target = torch.randn(2, 12).softmax(1), torch.randn(3, 12).softmax(1)
    draft_ids = torch.multinomial(draft, DRAWS, replacement=True).T
    probabilities = (data.put(each).expand(DRAWS, -1, -1) for each in (draft, target))
    ids, accepted = (t.cpu() for t in gk.verify_draft(data.put(draft_ids), *probabilities))
    steps = torch.arange(3)
    assert torch.equal(ids == -1, steps > accepted[:, None])
    assert ((ids[:, :2] == draft_ids) | (steps[:2] >= accepted[:, None])).all()
    for step in range(3):
        assert_distributed(ids[accepted >= step, step], target[step])
    first, second = torch.minimum(draft, target[:2]).double().sum(1)
    assert_distributed(accepted, torch.stack([1 - first, first * (1 - second), first * second]))


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_greedy_models_agree_up_to_their_first_difference(gk, data, dtype, layout):
    drafted = torch.tensor([[4, 600, 0], [4, 7, 0], [5, 600, 0], [4, -1, 0], [4, 600, 601]])
    wanted = torch.tensor([4, 600, 0, 9]).expand(5, -1)
    hot = (F.one_hot(each.clamp(0, 600), 601).to(dtype) for each in (drafted, wanted))
    ids, accepted = gk.verify_draft(*data.put((drafted.int(), *hot), layout))
    assert accepted.tolist() == [3, 1, 0, 1, 2]
    assert torch.equal(ids.cpu(), wanted.where(torch.arange(4) <= accepted.cpu()[:, None], -1))


@pytest.mark.memcheck
@pytest.mark.parametrize("wrong", [0.0, math.nan, math.inf, -1.0])
def test_any_probabilities_give_a_word(gk, data, wrong):
    draft_ids, bad = data.indices([[1]] * 8), data.put(torch.full((8, 2, 3), wrong))
    certain = data.put(torch.tensor([0.0, 0.0, 1.0]).repeat(8, 2, 1))
    assert (gk.verify_draft(draft_ids, bad[:, :1].abs(), certain)[0][:, 0] == 2).all()
    assert set(gk.verify_draft(draft_ids, certain[:, :1], bad)[0][:, 0].tolist()) <= {0, 1, 2}


@pytest.mark.parametrize(("batch", "count"), [(0, 2), (50, 0), (50, 3)])
def test_a_generator_repeats_its_draws(gk, data, batch, count):
    target = data.normal((batch, count + 1, 30)).softmax(2)
    inputs = data.put(torch.randint(30, (batch, count))), target[:, 1:], target
    first, second = (
        gk.verify_draft(*inputs, generator=torch.Generator(data.device).manual_seed(1))
        for _ in range(2)
    )
    assert first[0].shape == (batch, count + 1) and (first[0][:, 0] >= 0).all()
    assert_same_bits(first, second)
