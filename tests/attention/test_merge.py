"""`merge_attention` against float64."""

import math

import pytest
import torch

from ..support.data import F32, FLOATS
from .support import assert_matches, attention, paged_inputs


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(3, 2, 5, 7, 40), (1, 5, 3, 128), (4, 33), (0, 2, 8)], ids=str)
def test_merging(gk, data, dtype, shape):
    outputs = data.put(torch.randn(shape).to(dtype), "misaligned")
    lses = data.put(100 + 3 * torch.randn(shape[:-1]), "stepped")
    exact = lses.cpu().double()
    expected = (exact.softmax(0)[..., None] * outputs.cpu().double()).sum(0), exact.logsumexp(0)
    assert_matches(gk.merge_attention(outputs, lses), expected)


def test_merged_parts_are_attention_over_all_keys(gk, data):
    inputs = paged_inputs(data, [37, 0, 1, 300, 16], 2, dtype=F32)
    table, parts = inputs["page_table"], []
    for remainder in range(3):
        own = table.where(table % 3 == remainder, -1)
        out, lse = gk.paged_attention(**inputs | {"page_table": own}, return_lse=True)
        parts.append((out.where(lse.isfinite()[..., None], math.nan), lse))
    assert_matches(gk.merge_attention(*zip(*parts, strict=True)), attention(**inputs))
