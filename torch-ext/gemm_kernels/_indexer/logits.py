"""The ops that score keys for DeepSeek's sparse attention, and their results."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._base import modes
from .._base.op import Op

FILL_UNUSED = modes.switch(0)  # with minus infinity
FROM_START = modes.switch(1)  # a row's first column is for its first key


def _logits(q: Tensor, *others: Any) -> Tensor:
    mode, columns = others[-2:]
    return q.new_empty(size=(*q.shape[:1], columns), dtype=modes.DTYPES[mode & modes.TYPE_MASK])


LOGITS = Op("indexer_logits", _logits)
PAGED_LOGITS = Op("paged_indexer_logits", _logits)
