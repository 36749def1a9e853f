"""A plain read of memory: the yardstick for a kernel that bandwidth limits, and never a peer."""

from __future__ import annotations

import torch
from torch import Tensor

from .results import OURS, Row
from .timing import Contender

PLAIN_READ = "plain read"
_ROW_WORDS = 8192


def plain_read(data: Tensor) -> dict[str, Contender]:
    """Ways to read the contiguous `data` once, but for a tail of under 32 KiB."""
    memory = data.view(-1).view(torch.uint8)
    whole = len(memory) - len(memory) % (4 * _ROW_WORDS)
    rows = memory[:whole].view(torch.int32).view(-1, _ROW_WORDS)

    def with_triton(call: int) -> Tensor:
        from .peers_read_kernel import row_maxima  # torch for the CPU comes without Triton

        return row_maxima(rows)

    return {
        f"{PLAIN_READ}/Triton": Contender(with_triton),
        f"{PLAIN_READ}/torch": Contender(lambda call: rows.amax(1)),
    }


def share_of_read(row: Row) -> dict[str, float | str]:
    """Our bandwidth over the faster read's, as a fact of a row whose race held `plain_read`."""
    times = row.times()
    ours, read = times[OURS], times.get(PLAIN_READ)
    return {"Share of a plain read": read / ours} if ours and read else {}
