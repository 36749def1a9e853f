"""index_select and index_copy."""

import pytest
import torch

from ..support.checks import assert_gaps_untouched, assert_same_bits
from ..support.data import bits
from .support import COMPUTABLE, FP8, I64, blank, drawn_shape, draws, laid_out, values


def drawn_case(data, rng):
    """Some indices are outside the axis, and some repeat."""
    shape, dtype = drawn_shape(rng, least_rank=1), rng.choice(COMPUTABLE + FP8)
    dim = rng.randrange(-len(shape), len(shape))
    entries = [rng.randint(-1, shape[dim]) for _ in range(rng.choice([0, 1, 2, 7]))]
    index = laid_out(data, rng, torch.tensor(entries, dtype=rng.choice([torch.int32, I64])))
    return laid_out(data, rng, values(shape, dtype)), dim, index


@pytest.mark.memcheck
def test_drawn_gathers(gk, data):
    for rng in draws(80, "select"):
        x, dim, index = drawn_case(data, rng)
        stored = bits(x).cpu()
        with_zeros = torch.cat([stored, torch.zeros_like(stored.narrow(dim, 0, 1))], dim)
        expected = with_zeros.index_select(dim, index.cpu() % (x.shape[dim] + 1)).view(x.dtype)
        assert_same_bits(gk.tensor.index_select(x, dim, index), expected)
        out = blank(data, rng, expected)
        assert_same_bits(gk.tensor.index_select(x, dim, index, out=out), expected)
        assert_gaps_untouched(out)


@pytest.mark.memcheck
def test_drawn_scatters(gk, data):
    for rng in draws(80, "copy"):
        x, dim, index = drawn_case(data, rng)
        shape = list(x.shape)
        shape[dim] = len(index)
        source, expected = laid_out(data, rng, values(shape, x.dtype)), x.cpu().clone()
        for place, entry in enumerate(index.tolist()):
            if 0 <= entry < x.shape[dim]:
                expected.select(dim, entry).copy_(source.select(dim, place))
        assert_same_bits(gk.tensor.index_copy(x, dim, index, source), expected)
        assert gk.tensor.index_copy(x, dim, index, source, out=x) is x
        assert_same_bits(x, expected)
        assert_gaps_untouched(x)


def test_the_last_of_many_equal_indices_counts(gk, data):
    index, source = data.put(torch.arange(1000) % 10), data.normal((1000, 24))
    assert_same_bits(gk.tensor.index_copy(data.normal((10, 24)), 0, index, source), source[-10:])


def test_wild_indices_and_no_slices(gk, data):
    index = data.indices([2**62, -(2**63), 2**32], I64)
    for rows in (0, 4):
        x = data.normal((rows, 8))
        assert not gk.tensor.index_select(x, 0, index).any()
        assert_same_bits(gk.tensor.index_copy(x, 0, index, data.normal((3, 8))), x)
