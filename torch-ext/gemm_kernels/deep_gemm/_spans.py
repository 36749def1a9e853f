"""Groups along an axis whose sizes only the device knows."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._quantize.packed import require_tensor
from ._arguments import tensor


def indices(name: str, given: Tensor, count: int, beside: Tensor) -> Tensor:
    """`count` of them, as int64."""
    require_tensor(name, given, (torch.int32, torch.int64))
    if tensor(name, given, 1).shape[0] != count:
        raise ValueError(f"{name} has shape {list(given.shape)}, but must be [{count}]")
    if given.device != beside.device:
        raise ValueError(f"{name} is on {given.device}, but must be on {beside.device}")
    return given.long()


def starts_of(sizes: Tensor) -> Tensor:
    """Of groups that lie one after another."""
    return sizes.cumsum(0) - sizes


def take_rows(x: Tensor, rows: Tensor, filler: int = 0) -> Tensor:
    """`x[rows]`, with `filler` in place of a row that does not exist."""
    if x.shape[0] == 0:
        return x.new_full((rows.shape[0], x.shape[1]), filler)
    taken = x.index_select(0, rows.clamp(0, x.shape[0] - 1))
    return taken.masked_fill_(((rows < 0) | (rows >= x.shape[0]))[:, None], filler)


class Spans(NamedTuple):
    """At least one group."""

    starts: Tensor
    sizes: Tensor

    def spread(self, room: Tensor, places: int) -> Tensor:
        """Gives each group its `room` in turn, and returns what each place then holds, or -1."""
        ends, place = room.cumsum(0), torch.arange(places, device=room.device)
        group = torch.searchsorted(ends, place, right=True).clamp(max=room.shape[0] - 1)
        within = place - (ends - room)[group]
        return torch.where(within < self.sizes[group], self.starts[group] + within, -1)


def psum_spans(ends: Tensor, alignment: int, length: int) -> Spans:
    """Each group starts at the first multiple of `alignment` from the end of the one before."""
    ends = ends.clamp(0, length).cummax(0).values
    before = torch.cat([ends.new_zeros(1), ends[:-1]])
    starts = before + -before % alignment
    return Spans(starts, (ends - starts).clamp(min=0))
