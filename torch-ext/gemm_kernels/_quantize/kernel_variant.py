"""What a kernel for a custom activation is compiled for."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .formula import Formula

CHUNK = 8


class Variant(NamedTuple):
    """All that a compiled kernel depends on."""

    formula: Formula
    in_type: torch.dtype
    out_type: torch.dtype
    block: int | None
    power_of_two: bool
    access: str  # "whole" chunks, whole chunks of "alternating" gates and ups, or "strided"
    architecture: str
