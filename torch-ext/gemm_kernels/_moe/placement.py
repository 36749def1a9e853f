"""Which token lies in which row of the message to the other ranks. Nothing is read on the host.

The message holds each rank's rows in turn, and those hold its tokens in their order.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Placement(NamedTuple):
    """An index one past the end stands for nothing."""

    tokens: Tensor  # [rows]: the token in each row
    places: Tensor  # [copies, tokens]: each token's rows, in the order of the ranks
    missed: Tensor | None  # [ranks, tokens]: what did not fit, where there is a capacity

    def spread(self, values: Tensor, padding: int = 0) -> Tensor:
        """The message's rows, from a row for each token."""
        return F.pad(values, (0, 0, 0, 1), value=padding).index_select(0, self.tokens)

    def summed(self, rows: Tensor) -> Tensor:
        """Each token's sum in fp32. One addition after another fixes its order."""
        rows = F.pad(rows, (0, 0, 0, 1))
        total = rows.new_zeros((self.places.shape[1], rows.shape[1]), dtype=torch.float32)
        for places in self.places.unbind():
            total += rows.index_select(0, places)
        return total


def destinations(ids: Tensor, share: int, ranks: int) -> Tensor:
    """`[ranks, tokens]`: whether the rank holds any of the token's experts."""
    holders = ids.div(share, rounding_mode="floor") if share else torch.full_like(ids, -1)
    return (holders == torch.arange(ranks, device=ids.device)[:, None, None]).any(dim=2)


def _places(rows: Tensor, is_sent: Tensor, size: int, top_k: int) -> Tensor:
    # A token goes to `top_k` ranks at most, so its sum need not grow with the group.
    places = torch.where(is_sent, rows, size)
    return places if places.shape[0] <= top_k else places.sort(dim=0).values[:top_k]


def without_gaps(wanted: Tensor, size: int, top_k: int) -> Placement:
    """`size` is the number of true values in `wanted`."""
    rows = wanted.flatten().cumsum(0).view(wanted.shape) - 1
    tokens = torch.nonzero_static(wanted, size=size)[:, 1]
    return Placement(tokens, _places(rows, wanted, size, top_k), None)


def with_capacity(wanted: Tensor, capacity: int, top_k: int) -> Placement:
    """Each rank gets the first `capacity` of its tokens, and then padding."""
    ranks = wanted.shape[0]
    rows = torch.arange(ranks * capacity, device=wanted.device).view(ranks, capacity)
    counts = wanted.cumsum(1)
    tokens = torch.searchsorted(counts, rows % capacity, right=True).flatten()
    missed = wanted & (counts > capacity)
    places = _places(rows[:, :1] + counts - 1, wanted & ~missed, ranks * capacity, top_k)
    return Placement(tokens, places, missed)
