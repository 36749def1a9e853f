"""Casts and products that sum over tokens, as weight gradients do."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._ops import ops
from .._quantize.quantized import Operand, Quantized, split

BLOCK = 128

_quantize_transposed = ops.quantize_transposed.default
_k_grouped_gemm = ops.k_grouped_gemm.default
_STRAIGHT = modes.VARIANT


class Casts(NamedTuple):
    """What was not asked for is empty."""

    transposed: Quantized
    straight: Quantized
    block_ends: Tensor


def quantize_transposed(
    x: Tensor, offsets: Tensor | None = None, *, block_rows: int = 1, straight: bool = False
) -> Casts:
    """Casts `x.mT` to e4m3 in blocks of `block_rows` x 128 and, if `straight`, `x` in 1 x 128.

    The rows of `x`, or each group of them, are first padded with zeros to whole blocks.
    """
    mode = modes.FP8_TYPES[torch.float8_e4m3fn] + (_STRAIGHT if straight else 0)
    parts = call(_quantize_transposed, x, mode, block_rows, offsets)
    return Casts(Quantized(parts[0], parts[1]), Quantized(parts[2], parts[3]), parts[4])


def padded_transposes(a: Tensor, b: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`a.T`, `b.T` and the block ends, laid out as by `quantize_transposed`, but not cast."""
    rows, groups = a.shape[0], offsets.shape[0]
    bounds = torch.cat([offsets.new_zeros(1), offsets])
    padding = torch.cat([offsets.new_zeros(1), (-bounds.diff() % BLOCK).cumsum(0)])
    row = torch.arange(rows, dtype=offsets.dtype, device=a.device)
    places = row + padding[torch.searchsorted(offsets, row, right=True)]

    def padded(x: Tensor) -> Tensor:
        zeros = x.new_zeros((BLOCK * (rows // BLOCK + groups + 1), x.shape[1]))
        return zeros.index_put_((places,), x).t()

    return padded(a), padded(b), (offsets + padding[1:]) // BLOCK


def k_grouped_gemm(
    a: Operand, b: Operand, block_ends: Tensor, out_dtype: torch.dtype, c: Tensor | None = None
) -> Tensor:
    """`a[:, K_g] @ b[:, K_g].T + c[g]` for each group `g`, whose blocks end at `block_ends[g]`."""
    mode = modes.product_mode(None, out_dtype, False)
    result: Tensor = call(_k_grouped_gemm, *split("a", a), *split("b", b), mode, block_ends, c)
    return result
