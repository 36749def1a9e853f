"""The table of packed formats. What their codes stand for is in the core's table of types."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from . import rounding

WHOLE_ROW = -1


class Format(NamedTuple):
    code: int  # its gk_dtype
    bits: int
    # For `quantize_packed`, which lacks the formats that have none. It also sets the scale's type.
    round: Callable[[Tensor, rounding.Levels], rounding.Rounded] | None = None
    default_group: int = 128
    groups: tuple[int, ...] = (32, 64, 128, WHOLE_ROW)
    is_signed: bool = False  # `pack` and `unpack` deal in two's complement, and not in codes


FORMATS = {
    "int4": Format(11, 4, rounding.to_int4, is_signed=True),
    "uint4": Format(12, 4, rounding.to_uint4),
    "binary": Format(13, 1),
    "nf4": Format(14, 4, rounding.to_levels, default_group=64),
    "mxfp4": Format(15, 4, rounding.to_mxfp4, default_group=32, groups=(32,)),
    "fp4": Format(16, 4, rounding.to_levels, default_group=64),
}
