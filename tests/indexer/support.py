"""The indexer's inputs, and its logits in float64."""

import torch

from ..support.checks import assert_exact
from ..support.data import F32
from ..support.reference import E4M3


def values(data, shape, exact):
    return data.integers(shape, E4M3) if exact else data.normal(shape, E4M3)


def queries(data, tokens, heads, size, exact=True):
    """`q` and `weights`."""
    weights = data.integers((tokens, heads), F32) if exact else data.normal((tokens, heads), F32)
    return values(data, (tokens, heads, size), exact), weights


def keys(data, count, size, exact=True):
    scale = 2.0 ** torch.randint(-2, 3, (count,)) if exact else 0.5 + torch.rand(count)
    return values(data, (count, size), exact), data.put(scale)


def all_logits(q, kv, weights):
    """`[T, N]`, whatever the ranges."""
    q, values, scale, weights = (x.cpu().double() for x in (q, *kv, weights))
    return ((q @ values.T).relu() * weights[..., None]).sum(1) * scale.flatten()


def within(logits, starts, ends):
    columns = torch.arange(logits.shape[1])
    held = (columns >= starts.cpu()[:, None]) & (columns < ends.cpu()[:, None])
    return logits.masked_fill(~held, -torch.inf)


def cache_of(kv, slots):
    """Pages with their keys and then their scales."""
    values, scale = (part.cpu().view(torch.uint8).view(len(kv[0]) // slots, -1) for part in kv)
    return torch.cat([values, scale], 1).view(len(values), slots, 1, -1)


def paged_logits(q, kv, weights, lengths, table, slots, columns):
    """For `q` `[B, n, H, D]` and `lengths` `[B, n]`."""
    by_page = all_logits(q.flatten(0, 1), kv, weights).unflatten(1, (-1, slots))
    expected = torch.full((len(by_page), max(columns, table.shape[1] * slots)), -torch.inf).double()
    for token, pages in enumerate(table.repeat_interleave(q.shape[1], 0).tolist()):
        for entry, page in enumerate(pages):
            if 0 <= page < by_page.shape[1]:
                expected[token, entry * slots : (entry + 1) * slots] = by_page[token, page]
    return within(expected[:, :columns], torch.zeros(len(expected)), lengths.flatten())


def assert_logits(result, expected, clean=True):
    """Without `clean`, only those within the ranges."""
    assert result.shape == expected.shape
    scored = ... if clean else expected != -torch.inf
    assert_exact(result.cpu()[scored], expected[scored])
