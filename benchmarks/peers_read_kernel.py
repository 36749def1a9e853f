"""The Triton kernel of the plain read."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _row_maxima(rows: tl.tensor, maxima: tl.tensor, WIDTH: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    words = tl.load(rows + row * WIDTH + tl.arange(0, WIDTH), eviction_policy="evict_first")
    tl.store(maxima + row, tl.max(words, 0))


def row_maxima(rows: Tensor) -> Tensor:
    """The rows are contiguous, and their width is a power of two."""
    maxima = rows.new_empty(len(rows))
    _row_maxima[(len(rows),)](rows, maxima, WIDTH=rows.shape[1], num_warps=8)
    return maxima
