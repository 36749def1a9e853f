"""The transposing cast, for products that sum over tokens."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._base.op import Op
from .quantized import Quantized, block_count, new_quantized

BLOCK = 128

_STRAIGHT = modes.switch(1)


class Casts(NamedTuple):
    """What was not asked for is empty."""

    transposed: Quantized
    straight: Quantized
    block_ends: Tensor


def _results(x: Tensor, mode: int, block_rows: int, offsets: Tensor | None) -> tuple[Tensor, ...]:
    shape = [*x.shape]
    groups = 0 if offsets is None or len(offsets.shape) == 0 else offsets.shape[0]
    if len(shape) > 1:
        rows = shape[-2]
        blocks = block_count(rows, BLOCK) if offsets is None else rows // BLOCK + groups + 1
        shape[-2:] = shape[-1], BLOCK * blocks
    return (
        *new_quantized(x, mode, block_rows, BLOCK, shape),
        *new_quantized(x, mode, 1, BLOCK, x.shape if mode & _STRAIGHT else [0]),
        x.new_empty(groups, dtype=torch.int32),
    )


_QUANTIZE_TRANSPOSED = Op("quantize_transposed", _results)


def quantize_transposed(
    x: Tensor, offsets: Tensor | None = None, *, block_rows: int = 1, straight: bool = False
) -> Casts:
    """Casts `x.mT` to e4m3 in blocks of `block_rows` x 128 and, if `straight`, `x` in 1 x 128.

    The rows of `x`, or each group of them, are first padded with zeros to whole blocks.
    """
    mode = modes.FP8_TYPES[torch.float8_e4m3fn] + (_STRAIGHT if straight else 0)
    parts = call(_QUANTIZE_TRANSPOSED, (x, mode, block_rows, offsets))
    return Casts(Quantized(parts[0], parts[1]), Quantized(parts[2], parts[3]), parts[4])
