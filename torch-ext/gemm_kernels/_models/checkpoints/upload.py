"""Reads runs of bytes from files onto a GPU.

Reading into pinned memory spares the page faults of a mapped file, and threads can do it at once.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_PINNED_BYTES = 1 << 24


class Run(NamedTuple):
    path: str
    start: int
    size: int


def _in_chunks(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Each fills a pinned buffer, but for the last."""
    chunk: list[Run] = []
    room = _PINNED_BYTES
    for path, start, size in runs:
        while size:
            chunk.append(Run(path, start, step := min(size, room)))
            start, size, room = start + step, size - step, room - step
            if not room:
                yield chunk
                chunk, room = [], _PINNED_BYTES
    yield from [chunk] if chunk else []


def uploaded(runs: Sequence[Run], device: torch.device) -> Tensor:
    """Their bytes, one run after the other. The copies are queued on the current stream."""
    whole = torch.empty(sum(run.size for run in runs), dtype=torch.uint8, device=device)
    with contextlib.ExitStack() as files:
        opened = functools.cache(lambda path: files.enter_context(open(path, "rb")))
        for chunk, place in zip(_in_chunks(runs), whole.split(_PINNED_BYTES)):
            pinned = torch.empty_like(place, device="cpu", pin_memory=place.is_cuda)
            rest = memoryview((ctypes.c_char * len(pinned)).from_address(pinned.data_ptr()))
            for path, start, size in chunk:
                if os.preadv(opened(path).fileno(), [rest[:size]], start) != size:
                    raise ValueError(f"{path} was truncated while it was being read")
                rest = rest[size:]
            place.copy_(pinned, non_blocking=True)
    return whole
