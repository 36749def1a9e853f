"""The transposing cast."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from ..support import reference
from ..support.checks import assert_same_bits, kernels_of
from ..support.data import BF16, FLOATS, LAYOUTS
from ..support.reference import E4M3


@pytest.fixture
def transposed(gk):
    return gk._quantize.transposed


def padded(rows):
    return F.pad(rows, (0, 0, 0, -rows.shape[-2] % 128))


def assert_cast_of(result, x, block=(1, 128)):
    assert_same_bits(tuple(result), reference.quantize(x.cpu(), E4M3, block))


def uneven(data, shape, dtype):
    """Rows and columns differ in size, so that a scale from the wrong one shows."""
    x = torch.randn(shape) * torch.rand(*shape[:-1], 1) * torch.rand(shape[-1])
    return data.put(x.to(dtype))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "shape", [(1, 1), (128, 128), (130, 264), (257, 77), (3, 200, 136)], ids=str
)
@pytest.mark.parametrize("block_rows", [1, 128])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_both_casts_follow_the_rule_of_quantize(transposed, data, shape, block_rows, dtype):
    x = uneven(data, shape, dtype)
    casts = transposed.quantize_transposed(x, block_rows=block_rows, straight=True)
    assert_cast_of(casts.transposed, padded(x).mT, (block_rows, 128))
    assert_cast_of(casts.straight, x)
    alone = transposed.quantize_transposed(x, block_rows=block_rows)
    assert_same_bits(alone.transposed, casts.transposed)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cast_takes_any_layout(transposed, data, layout):
    x = uneven(data, (140, 136), BF16)
    casts = transposed.quantize_transposed(data.put(x, layout), straight=True)
    assert_cast_of(casts.transposed, padded(x).mT)
    assert_cast_of(casts.straight, x)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "offsets",
    [[130, 130, 137], [0, 0], [300], [128, 256], [], [200, -5, 90, 10**6], list(range(300))],
    ids=lambda offsets: str(offsets[:4]),
)
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_each_group_is_padded_on_its_own(transposed, data, offsets, index_type):
    x = uneven(data, (300, 24), BF16)
    casts = transposed.quantize_transposed(x, data.indices(offsets, index_type), straight=True)
    ends = [min(end, 300) for end in itertools.accumulate([0, *offsets, 300], max)]
    groups = [padded(x[start:end].cpu()) for start, end in itertools.pairwise(ends)]
    rows = torch.cat(groups)
    rows = F.pad(rows, (0, 0, 0, 128 * (2 + len(offsets) + 1) - len(rows)))
    assert_cast_of(casts.transposed, rows.mT)
    assert_cast_of(casts.straight, x)
    blocks = itertools.accumulate(len(group) // 128 for group in groups[:-1])
    assert casts.block_ends.tolist() == list(blocks)


def test_nan_stays_in_its_own_group_and_column(transposed, data):
    x, offsets = uneven(data, (40, 16), BF16), data.indices([10, 40])
    expected = reference.real(transposed.quantize_transposed(x, offsets).transposed).cpu()
    x[3, 5] = torch.nan
    values, scale = transposed.quantize_transposed(x, offsets).transposed
    assert not values[:, 10:128].view(torch.uint8).any()
    expected[5, :128] = torch.nan
    torch.testing.assert_close(
        reference.real((values, scale)).cpu(), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.gpu
def test_the_cast_is_one_kernel(transposed, data):
    x, offsets = data.normal((300, 256)), data.indices([130, 130, 300])
    torch.use_deterministic_algorithms(False)  # which would fill each new tensor
    assert len(kernels_of(lambda: transposed.quantize_transposed(x, offsets, straight=True))) == 1


def test_bad_arguments_are_named(transposed, data):
    x = data.normal((8, 16))
    with pytest.raises(ValueError, match=r"\bx\b"):
        transposed.quantize_transposed(x[None], data.indices([8]))
    with pytest.raises(TypeError, match="offsets"):
        transposed.quantize_transposed(x, data.normal([2]))
