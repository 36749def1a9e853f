"""Scattered caches, and attention over them in float64."""

import itertools
import math

import torch

from ..support.checks import assert_close
from ..support.data import BF16, F32


def paged_inputs(data, lengths, tokens=1, *, heads=(4, 2), sizes=(64, 64), page_size=16, **types):
    """Pages lie in a random order, and NaN fills every slot that no sequence uses.

    `tokens` is one number for all sequences, or a list, which packs them.
    """
    most = -(-max(lengths, default=0) // page_size) + 1
    pages = len(lengths) * most
    table = torch.randperm(pages).view(len(lengths), most).int()
    is_used = torch.zeros(pages, page_size, dtype=torch.bool)
    is_used[table] = (torch.arange(most * page_size) < torch.tensor(lengths)[:, None]).view(
        len(lengths), most, page_size
    )
    inputs = {"page_table": table, "lengths": torch.tensor(lengths, dtype=torch.int32)}
    for name, size in zip(("k_cache", "v_cache"), sizes, strict=True):
        values = torch.randn(pages, page_size, heads[1], size)
        values[~is_used] = types.get("unused", math.nan)
        inputs[name] = values.to(types.get("cache", types.get("dtype", BF16)))
    if isinstance(tokens, list):
        inputs["cu_seqlens_q"] = torch.tensor([0, *itertools.accumulate(tokens)], dtype=torch.int32)
    rows = (sum(tokens),) if isinstance(tokens, list) else (len(lengths), tokens)
    inputs["q"] = torch.randn(*rows, heads[0], sizes[0]).to(types.get("dtype", BF16))
    return {name: data.put(tensor) for name, tensor in inputs.items()}


def positions(rows, lengths, cu_seqlens_q):
    """Each new token's row, sequence and position."""
    if cu_seqlens_q is None:
        starts = [sequence * rows[1] for sequence in range(rows[0] + 1)]
    else:
        starts = cu_seqlens_q.tolist()
    for sequence, (start, end) in enumerate(itertools.pairwise(starts)):
        for row in range(start, end):
            yield row, sequence, int(lengths[sequence]) - (end - row)


def slots(cache, table, keys):
    """The page and the place in it of each of these keys that has them."""
    pages, page_size = cache.shape[:2]
    found = [(int(table[key // page_size]), key % page_size) for key in keys]
    return [(page, place) for page, place in found if 0 <= page < pages]


def scaled(cache, scale):
    factor = torch.as_tensor(1.0 if scale is None else scale).cpu().double()
    return cache.cpu().double() * factor.reshape(-1, 1)


def attention(q, k_cache, v_cache, page_table, lengths, **options):
    """The output and the lse."""
    get, shape, table = options.get, q.shape[:-1], page_table.cpu()
    group, capacity = q.shape[-2] // k_cache.shape[2], table.shape[1] * k_cache.shape[1]
    keys, values = (
        scaled(cache, get(name)).repeat_interleave(group, 2)
        for cache, name in ((k_cache, "k_scale"), (v_cache, "v_scale"))
    )
    queries = q.cpu().double().flatten(0, -3) * get("scale", q.shape[-1] ** -0.5)
    sinks = get("sinks", torch.full(shape[-1:], -math.inf)).cpu().double()
    out = torch.zeros(*queries.shape[:-1], values.shape[-1], dtype=torch.float64)
    lse = sinks.expand(queries.shape[:-1]).clone()
    left = get("window", (None, None))[0]
    for row, sequence, position in positions(shape, lengths, get("cu_seqlens_q")):
        first = 0 if left in (None, -1) else max(position - left, 0)
        if seen := slots(k_cache, table[sequence], range(first, min(position + 1, capacity))):
            at = torch.tensor(seen).unbind(1)
            logits = torch.einsum("hd,khd->kh", queries[row], keys[at])
            if cap := get("softcap"):
                logits = cap * (logits / cap).tanh()
            lse[row] = torch.cat([logits, sinks[None]]).logsumexp(0)
            out[row] = torch.einsum("kh,khd->hd", (logits - lse[row]).exp(), values[at])
    return out.view(*shape, values.shape[-1]), lse.view(shape)


def assert_matches(results, expected):
    assert_close(results[0], expected[0])
    assert results[1].dtype == F32
    torch.testing.assert_close(results[1].cpu().double(), expected[1], rtol=1e-5, atol=1e-5)
