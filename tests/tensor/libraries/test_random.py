import functools
import math

import pytest
import torch

from ...support.checks import assert_same_bits
from ...support.data import BF16, F16, F32
from ..support import blank, drawn_shape, draws

pytestmark = pytest.mark.cuda_only


@pytest.fixture(params=["uniform", "normal"])
def draw(request, gk, device):
    numbers = (2, 3) if request.param == "normal" else ()
    return functools.partial(getattr(gk.tensor, request.param), *numbers, device=device)


def test_the_distribution(draw):
    count = 200_000
    values = draw([count], seed=2**64 - 1).cpu().double().sort().values
    shares = torch.special.ndtr((values - 2) / 3) if draw.args else values
    assert shares[0] > 0 and shares[-1] <= 1
    # Kolmogorov's bound for a chance of 1e-5.
    assert (shares - torch.arange(count) / count).abs().max() < 2.5 / math.sqrt(count)


def test_a_call_is_a_stretch_of_its_seeds_sequence(draw, data):
    sequence = draw([5000], seed=7)
    assert not torch.equal(sequence, draw([5000], seed=8))
    for rng in draws(25, draw.args):
        shape, offset, dtype = (
            drawn_shape(rng),
            rng.randrange(2000),
            rng.choice([F32, F32, F16, BF16]),
        )
        expected = sequence[offset : offset + math.prod(shape)].view(shape).to(dtype)
        assert_same_bits(draw(shape, seed=7, offset=offset, dtype=dtype), expected)
        assert_same_bits(
            draw(shape, seed=7, offset=offset, out=blank(data, rng, expected)), expected
        )


def test_an_odd_count_writes_nothing_beyond_itself(draw, data):
    memory = data.nans([8], F32)
    draw([7], seed=0, out=memory[:7])
    assert memory.isnan().tolist() == [False] * 7 + [True]
