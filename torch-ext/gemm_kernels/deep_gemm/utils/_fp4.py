"""Rounding to e2m1, whose codes DeepGEMM keeps two to an int8."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._quantize.packed import Packed, pack, require_tensor
from .._arguments import tensor

_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LARGEST = _LEVELS[-1]
_SIGN = 8


def nearest_codes(x: Tensor) -> Tensor:
    """A tie goes to the smaller magnitude, and zero has no sign, as in DeepGEMM."""
    size, codes = x.abs(), torch.zeros_like(x, dtype=torch.uint8)
    for lower, upper in zip(_LEVELS, _LEVELS[1:]):
        codes += size > (lower + upper) / 2
    return torch.where((x < 0) & (codes > 0), codes + _SIGN, codes)


def to_bytes(codes: Tensor) -> Tensor:
    return pack(codes, "mxfp4").data.view(torch.int8)


def from_bytes(name: str, data: Tensor, scale: Tensor | None = None) -> Packed:
    require_tensor(name, data, (torch.int8, torch.uint8))
    return Packed(tensor(name, data, 2).view(torch.uint8), "mxfp4", scale)
