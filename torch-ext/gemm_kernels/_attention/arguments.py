"""Arguments that several kinds of attention take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._base import modes


def scale_tensor(name: str, scale: Any, neighbour: Any) -> Tensor | None:
    if scale is None or isinstance(scale, Tensor):
        return scale
    value = modes.as_float(name, scale, "a tensor or a number")
    device = neighbour.device if isinstance(neighbour, Tensor) else None  # else the op names it
    return torch.full((), value, dtype=torch.float32, device=device)


def keys_seen(window: Any) -> tuple[int, int]:
    """On each side, a query's own included; 0 for all."""
    if window is None:
        return 0, 0
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}, but must be (left, right) or None")
    left, right = [-1 if side is None else side for side in window]
    for side in (left, right):
        modes.require_count("a side of window", side, least=-1, most=2**62)
    return int(left) + 1, int(right) + 1
