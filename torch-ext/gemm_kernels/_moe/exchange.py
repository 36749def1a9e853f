"""All-to-all of several matrices in one message, since each collective has its own latency."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_ALIGNMENT = 16  # bytes; kernels then read each part where it arrives


class Exchange(NamedTuple):
    """The rows that go to each rank, and come from it. Without the lists, all are as many."""

    group: Any
    sent: list[int] | None = None
    received: list[int] | None = None

    def back(self) -> Exchange:
        return Exchange(self.group, self.received, self.sent)

    def run(self, *parts: Tensor) -> list[Tensor]:
        """Takes contiguous matrices with equally many rows, in the order of the ranks."""
        message = _joined(parts)
        rows = message.shape[0] if self.received is None else sum(self.received)
        arrived = message.new_empty((rows, message.shape[1]))
        dist.all_to_all_single(arrived, message, self.received, self.sent, group=self.group)
        return _split(arrived, parts)


def _gap(width: int) -> int:
    """After a part. A message without any bytes would have strides that `view` refuses."""
    return -width % _ALIGNMENT if width else _ALIGNMENT


def _joined(parts: Sequence[Tensor]) -> Tensor:
    pieces = []
    for part in parts:
        piece = part.view(torch.uint8)
        pieces.append(piece)
        if gap := _gap(piece.shape[1]):
            pieces.append(piece.new_zeros((piece.shape[0], gap)))
    return torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0]


def _split(message: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts, start = [], 0
    for part in like:
        width = part.shape[1] * part.element_size()
        parts.append(message[:, start : start + width].view(part.dtype))
        start += width + _gap(width)
    return parts
