"""Decode attention over a paged cache."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tests.support import reference
from tests.support.reference import E4M3

from .. import peers_attention
from ..checks import require, sample
from ..operands import rotation_calls
from ..peers_attention import Check, Decode
from ..peers_read import plain_read, share_of_read
from ..results import OURS, Row
from ..timing import DENSE_CALLS, Contender
from .base import Bench, Suite

# Of a single row, whose weights, partial sums and result may each be rounded to bf16.
_TOLERANCE = 1e-2
_CHECKED_ROWS = 3
_FP8_KEY_SCALE = 1 / 160  # brings the operands' FP8 values back to deviation 1
_LARGE_CACHE_BYTES = 1e9
_BYTES_PER_GRAPH = 4e9
_LATENT = 512


class Step(NamedTuple):
    batch: int
    keys: int  # of the longest sequence
    kind: str = "32/8 heads"
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    tokens: int = 1
    page_size: int = 16
    dtype: torch.dtype = torch.bfloat16
    spread: str = "equal"  # of the lengths; or "one long", or "uniform"
    heads_first: bool = False
    latent: bool = False

    def __str__(self) -> str:
        return f"{self.kind} batch={self.batch} keys={self.keys}"

    def shrunk(self) -> Step:
        return self._replace(batch=2, keys=3 * self.page_size, tokens=min(self.tokens, 16))

    def lengths(self) -> list[int]:
        if self.spread == "equal":
            return [self.keys] * self.batch
        if self.spread == "one long":
            return [self.keys] + [max(1, self.keys // 128)] * (self.batch - 1)
        return [self.keys, *random.Random(0).choices(range(1, self.keys + 1), k=self.batch - 1)]


def operands(bench: Bench, case: Step) -> tuple[Decode, Tensor]:
    """Also returns the memory of the cache's first copy."""
    lengths = torch.tensor(case.lengths(), dtype=torch.int32)
    counts = (lengths + case.page_size - 1) // case.page_size
    used = torch.arange(int(counts.max())) < counts[:, None]
    pages = int(counts.sum())
    table = torch.zeros(used.shape, dtype=torch.int32)
    table[used] = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).int()

    page = (case.kv_heads, case.page_size) if case.heads_first else (case.page_size, case.kv_heads)
    copies = bench.copies((1 if case.latent else 2, pages, *page, case.size), case.dtype)
    views = [copy.transpose(2, 3) if case.heads_first else copy for copy in copies]
    caches = [(view[0], view[0, ..., :_LATENT] if case.latent else view[1]) for view in views]
    q = bench.values((case.batch, case.tokens, case.heads, case.size), torch.bfloat16)
    # The values get no scale, for which FlashInfer would launch one more kernel.
    k_scale = _FP8_KEY_SCALE if case.dtype == E4M3 else None
    return Decode(q, caches, table.to(q.device), lengths.to(q.device), k_scale), copies[0]


def _expected(step: Decode, sequence: int, head: int) -> Tensor:
    q = step.q[sequence, :, head].double()
    length = int(step.lengths[sequence])
    pages = step.page_table[sequence, : math.ceil(length / step.page_size)].long()

    def rows(cache: Tensor) -> Tensor:
        own = cache[:, :, head * cache.shape[2] // step.q.shape[2]]
        return own.view(torch.uint8)[pages].view(cache.dtype).flatten(0, 1)[:length].double()

    k, v = map(rows, step.cache(0))
    logits = q @ k.T * (step.k_scale or 1.0) / math.sqrt(q.shape[1])
    later = torch.ones_like(logits, dtype=torch.bool).triu(length - len(q) + 1)
    return logits.masked_fill(later, -torch.inf).softmax(-1) @ v


def attention_check(step: Decode) -> Check:
    batch, _, heads, _ = step.q.shape
    places = [divmod(row, heads) for row in sample(batch * heads, _CHECKED_ROWS)]
    expected = [_expected(step, *place) for place in places]

    def check(result: Tensor) -> float:
        picked = [result[sequence, :, head].clone() for sequence, head in places]
        result.fill_(torch.nan)  # or the next contender could inherit the memory, and the answer
        # Row by row, since a short sequence's larger values would hide a long one's error.
        errors = map(reference.relative_error, picked, expected)
        return max(require(error, _TOLERANCE) for error in errors)

    return check


def _peers(case: Step, step: Decode, check: Check) -> dict[str, Contender]:
    if case.latent:
        return peers_attention.flashinfer_latent(step, check)
    peers = peers_attention.flashinfer_paged(step, check)
    if case.spread == "equal" and case.dtype != E4M3:
        unpaged = step.unpaged()
        peers["cuDNN"] = peers_attention.cudnn(unpaged, attention_check(unpaged))
    return peers


def attention(bench: Bench, case: Step) -> Iterator[Row]:
    step, memory = operands(bench, case)
    check = attention_check(step)

    def ours(call: int) -> Tensor:
        return bench.gk.paged_attention(
            step.q, *step.cache(call), step.page_table, step.lengths, k_scale=step.k_scale
        )

    peers = _peers(case, step, check)
    contenders = {OURS: Contender(ours, check), **peers}
    if memory.nbytes >= _LARGE_CACHE_BYTES or bench.smoke:
        contenders |= plain_read(memory)
    calls = rotation_calls(len(step.caches))
    if len(step.caches) == 1:
        calls = min(DENSE_CALLS, math.ceil(_BYTES_PER_GRAPH / memory.nbytes))
    libraries = list(dict.fromkeys(name.partition("/")[0] for name in peers))
    row = Row(str(case), case.kind, case.batch, bench.race(contenders, calls), libraries)
    row.facts |= share_of_read(row)
    yield row


_KEYS_BY_BATCH = {
    1: (128, 2048, 16384, 131072),
    4: (512, 8192),
    16: (2048, 32768),
    64: (512, 4096),
    256: (128, 2048),
}
_GRID = [Step(batch, keys) for batch, sizes in _KEYS_BY_BATCH.items() for keys in sizes]
_VARIATIONS = [
    Step(1, 16384, "32/4 heads", kv_heads=4),
    Step(64, 8192, "32/4 heads", kv_heads=4),
    Step(16, 4096, "32/32 heads", kv_heads=32),
    Step(64, 8192, "64/8 heads of 64", heads=64, size=64),
    Step(32, 4096, "16/8 heads of 256", heads=16, size=256),
    Step(1, 16384, "FP8 cache", dtype=E4M3),
    Step(64, 8192, "FP8 cache", dtype=E4M3),
    Step(64, 65536, "one long among short", spread="one long"),
    Step(64, 16384, "uniform lengths", spread="uniform"),
    Step(64, 4096, "heads first", heads_first=True),
    Step(1, 16384, "4 new tokens", tokens=4),
    Step(64, 4096, "4 new tokens", tokens=4),
    Step(1, 16384, "16 new tokens", tokens=16),
    Step(64, 4096, "16 new tokens", tokens=16),
]
# 34 GB each. They run last, so that a peer that faults on offsets past 32 bits spoils no other row.
_LARGEST = [Step(256, 32768), Step(64, 131072)]

SUITES: dict[str, Suite[Any]] = {
    "attention": Suite(
        "`paged_attention` on shuffled pages of 16, against the faster of FlashInfer, planned "
        "beforehand, and cuDNN, which gets a contiguous heads-first cache. Unless a case says "
        "otherwise, it has bf16, 32 query and 8 KV heads of 128, equal lengths and one new token. "
        "No cache is in L2 when its turn comes.",
        _GRID + _VARIATIONS + _LARGEST,
        attention,
    ),
    "attention-latent": Suite(
        "DeepSeek's latent attention, with keys of 576 whose first 512 are the values, on shuffled "
        "pages of 64, against FlashInfer's MLA kernels.",
        [
            Step(batch, 4096, f"{heads} heads", heads, 1, 576, page_size=64, latent=True)
            for heads in (16, 128)
            for batch in (1, 64)
        ],
        attention,
    ),
}
