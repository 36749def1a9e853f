"""Products whose groups lie along K, with sizes that are on the device.

The native call wants each group to start a block of 128, so the operands are first gathered so.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.calls import call_into
from .._base.modes import choose
from .._gemm.products import K_GROUPED_GEMM
from .._quantize.transposed import BLOCK
from ._arguments import Pair, tensor
from ._exponents import PER_WORD, bytes_of, powers_of
from ._spans import Spans, starts_of, take_rows
from .utils.math import align, ceil_div

_SCALES_PER_BLOCK = {32: 4, 64: 2, 128: 1}


def sources(spans: Spans, length: int) -> Tensor:
    """The row at each place of the gathered K, or -1. The groups add up to at most `length`."""
    blocks = length // BLOCK + spans.sizes.shape[0]
    return spans.spread(align(spans.sizes, BLOCK), BLOCK * blocks)


def gathered(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows].T`. The gaps are zeros, whatever the caller's padding holds."""
    if x.element_size() == 1:
        return take_rows(x.view(torch.uint8), rows).view(x.dtype).t()
    return take_rows(x, rows).t()


def _gathered_scale(
    name: str, given: Pair, spans: Spans, places: int, block: Sequence[int]
) -> Tensor | None:
    data, scale = given
    if scale is None:
        return None
    per_block = choose("the recipe's block along K", block[1], _SCALES_PER_BLOCK)
    rows = ceil_div(data.shape[0], block[0])
    if tensor(name + ".scale", scale, 2).shape[0] != rows:
        raise ValueError(
            f"{name}.scale has shape {list(scale.mT.shape)}, but must be [K blocks, {rows}]"
        )
    counts = held = ceil_div(spans.sizes, block[1])
    if scale.dtype == torch.int32:
        scale, held = powers_of(bytes_of(scale)), align(counts, PER_WORD)
    wanted = Spans(starts_of(held), counts).spread(align(counts, per_block), places // block[1])
    return take_rows(scale.t().float(), wanted, filler=1).t()


def multiply_gathered(a: Pair, b: Pair, d: Tensor, spans: Spans, c: Tensor | None) -> None:
    block_ends = ceil_div(spans.sizes, BLOCK).cumsum(0)
    call_into(K_GROUPED_GEMM, d, None, (*a, *b, 0, block_ends, c))


def multiply_spans(
    a: Pair, b: Pair, d: Tensor, spans: Spans, c: Tensor | None, recipe: Sequence[int]
) -> None:
    """For `a` `[M, K]` and `b` `[N, K]`, in which each group's scales follow the last group's."""
    length = a[0].shape[1]
    if b[0].shape[1] != length:
        raise ValueError(f"b has {b[0].shape[1]} rows, but a has {length}")
    rows = sources(spans, length)
    a_scale = _gathered_scale("a", a, spans, rows.shape[0], (recipe[0], recipe[2]))
    b_scale = _gathered_scale("b", b, spans, rows.shape[0], (recipe[1], recipe[2]))
    left, right = gathered(a[0].t(), rows), gathered(b[0].t(), rows)
    multiply_gathered((left, a_scale), (right, b_scale), d, spans, c)
