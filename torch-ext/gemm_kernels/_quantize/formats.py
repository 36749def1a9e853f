"""The table of packed formats. What their codes stand for is in the core's table of types."""

from __future__ import annotations

from typing import NamedTuple

import torch

from . import rounding

WHOLE_ROW = -1


class Format(NamedTuple):
    code: int  # its gk_dtype
    bits: int
    # For `quantize_packed`, which lacks the formats that have none. It also sets the scale's type.
    round: rounding.Rule | None = None
    default_group: int = 128
    groups: tuple[int, ...] = (16, 32, 64, 128, WHOLE_ROW)
    is_signed: bool = False  # `pack` and `unpack` deal in two's complement, and not in codes
    data_types: tuple[torch.dtype, ...] = (torch.uint8,)
    # If set, `quantize_packed` gives each matrix the global scale that takes this to its amax.
    global_range: int | None = None


FORMATS = {
    "int4": Format(11, 4, rounding.to_int4, is_signed=True),
    "uint4": Format(12, 4, rounding.to_uint4),
    "binary": Format(13, 1),
    "nf4": Format(14, 4, rounding.to_levels, default_group=64),
    "mxfp4": Format(15, 4, rounding.to_mxfp4, default_group=32, groups=(32,)),
    "fp4": Format(16, 4, rounding.to_levels, default_group=64),
    "nvfp4": Format(17, 4, rounding.to_nvfp4, default_group=16, groups=(16,), global_range=6 * 448),
    "int8": Format(18, 8, rounding.to_int8, is_signed=True, data_types=(torch.uint8, torch.int8)),
    "uint8": Format(19, 8, rounding.to_uint8),
    "e4m3": Format(20, 8, rounding.to_e4m3, data_types=(torch.uint8, torch.float8_e4m3fn)),
}
