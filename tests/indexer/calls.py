"""What the promises run of this family: see support/calls.py."""

import torch

from ..support.calls import Call
from .support import cache_of, keys, queries


def _contiguous(gk, data):
    q, weights = queries(data, 6, 32, 128, exact=False)
    starts, ends = data.put((torch.randint(20, (6,)).int(), torch.randint(30, 256, (6,)).int()))
    kv = keys(data, 256, 128, exact=False)
    return Call(gk.deep_gemm.fp8_mqa_logits, (q, kv, weights, starts, ends))


def _paged(gk, data):
    def function(q, cache, weights, lengths, table):
        return gk.deep_gemm.fp8_paged_mqa_logits(q, cache, weights, lengths, table, None, 128, True)

    q, weights = queries(data, 6, 32, 128, exact=False)
    cache = data.put(cache_of(keys(data, 256, 128, exact=False), 64))
    lengths, table = data.put((torch.randint(1, 128, (3, 2)).int(), torch.randint(4, (3, 2)).int()))
    return Call(function, (q.unflatten(0, (3, 2)), cache, weights, lengths, table))


CALLS = {"indexer logits": _contiguous, "paged indexer logits": _paged}
