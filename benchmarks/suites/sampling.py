"""Drawing the next token."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..peers_sampling import Filters, flashinfer_sample
from ..results import OURS, Row
from ..timing import DENSE_CALLS, Contender
from .base import Bench, Suite

_TEMPERATURE = 0.7
_DEVIATION = 3.0
_SLACK = 1e-4  # a word at a filter's edge may fall on either side in fp32
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_FILTERS = {
    "temperature": Filters(_TEMPERATURE),
    "top-k": Filters(_TEMPERATURE, top_k=50),
    "top-p": Filters(_TEMPERATURE, top_p=0.9),
    "top-k and top-p": Filters(_TEMPERATURE, top_k=50, top_p=0.9),
    "min-p": Filters(_TEMPERATURE, min_p=0.05),
}


class Draw(NamedTuple):
    filters: str
    dtype: str
    batch: int
    words: int = 151_936

    def __str__(self) -> str:
        return f"{self.filters} {self.dtype} batch={self.batch}"

    def shrunk(self) -> Draw:
        return self._replace(batch=3, words=500)


def kept_words(logits: Tensor, filters: Filters) -> Tensor:
    """Whether each word passes the filters in float64. Equal logits pass together."""
    scaled = logits.double() / filters.temperature
    ranked = scaled.sort(descending=True).values
    kept = torch.ones_like(ranked, dtype=torch.bool)
    if filters.top_k:
        kept &= ranked >= ranked[:, filters.top_k - 1, None]
    probs = ranked.masked_fill(~kept, -torch.inf).softmax(-1)
    if filters.top_p:
        kept &= probs.cumsum(-1) - probs < filters.top_p + _SLACK
    if filters.min_p:
        kept &= probs >= (1 - _SLACK) * filters.min_p * probs[:, :1]
    return scaled >= ranked.masked_fill(~kept, torch.inf).amin(-1, keepdim=True)


def draw_check(logits: Tensor, filters: Filters) -> Callable[[Tensor], float]:
    kept = kept_words(logits, filters).cpu()  # on a GPU, a wild index would end the whole run

    def check(result: Tensor) -> float:
        ids = result.tolist()
        result.fill_(-1)  # or the next contender could inherit the memory, and the answer
        if not all(0 <= word < len(row) and row[word] for row, word in zip(kept, ids, strict=True)):
            raise AssertionError("wrong result: a word that the filters drop was drawn")
        return 0.0

    return check


def sampling(bench: Bench, case: Draw) -> Iterator[Row]:
    normal = bench.values((case.batch, case.words), torch.float32)
    logits = (_DEVIATION * normal).to(_TYPES[case.dtype])
    filters = _FILTERS[case.filters]
    check = draw_check(logits, filters)
    ours = Contender(lambda call: bench.gk.sample(logits, **filters._asdict()), check)
    outcomes = bench.race({OURS: ours, **flashinfer_sample(logits, filters, check)}, DENSE_CALLS)
    yield Row(str(case), case.filters, case.batch, outcomes, ["FlashInfer"])


SUITES: dict[str, Suite[Any]] = {
    "sampling": Suite(
        "`sample` on 151,936 words at temperature 0.7, against FlashInfer's fastest way from the "
        "same logits to ids. Top-k is 50, top-p 0.9 and min-p 0.05. The logits are normal with "
        "deviation 3, and may stay in L2, as after the product that makes them. Our time includes "
        "torch's kernel for the random bits; FlashInfer's seed is fixed in the graph.",
        [Draw(name, dtype, batch) for name in _FILTERS for dtype in _TYPES for batch in (1, 64)],
        sampling,
    ),
}
