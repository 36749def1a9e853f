"""FP8 and int8 operands: making them, and undoing them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._base.modes import DTYPES, TYPE_MASK
from .._base.op import Op
from .operand import Operand, Parts, parts_of
from .packed import form_of, in_fp8, require_compute_dtype, shape_in_elements, with_unit_axes
from .sparse import SPARSE_DEQUANTIZE, Sparse24

POWER_OF_TWO = modes.switch(0)
HIGH_FLOOR = modes.switch(1)  # `QUANTIZE` takes DeepGEMM's least amax
BLOCK_SIDES = (1, 32, 64, 128)
_BLOCKS: modes.Codes = {**{side: side for side in BLOCK_SIDES}, None: -1}


class Quantized(NamedTuple):
    """Stands for `data * scale`. The scale's shape tells which block each of its values covers."""

    data: Tensor
    scale: Tensor


def block_count(size: int, side: int) -> int:
    return (size + side - 1) // side


def _blocks_along(size: int, side: int) -> int:
    return (size + side - 1) // side if side > 0 else int(bool(size > 0))


def new_quantized(
    x: Tensor, mode: int, block_rows: int, block_cols: int, shape: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Room for the data and the scales of `x`, or of another `shape` on its device."""
    counts = [*(x.shape if shape is None else shape)]
    data = x.new_empty(size=counts, dtype=DTYPES[mode & TYPE_MASK])
    if len(counts) < 2:
        counts = [_blocks_along(size, block_cols) for size in counts]
        return data, x.new_empty(size=counts, dtype=torch.float32)
    counts[-1] = _blocks_along(counts[-1], block_cols)
    if block_rows != 1:
        counts[-2] = _blocks_along(counts[-2], block_rows)
    if block_rows != 1 or counts[-1] <= 1:
        return data, x.new_empty(size=counts, dtype=torch.float32)
    # A product reads the scales of many rows for one block of K, so those lie side by side.
    strides = [1, counts[-2]]
    for count in counts[-3::-1]:
        strides = [strides[-1], *strides[:-1], strides[-1] * count]
    return data, x.new_empty_strided(counts, strides, dtype=torch.float32)


def _dequantized(
    q: Tensor, scale: Any, zero_point: Any, order: Any, global_scale: Any, packing: int, mode: int
) -> Tensor:
    return q.new_empty(size=shape_in_elements(q, packing), dtype=DTYPES[mode & TYPE_MASK])


QUANTIZE = Op("quantize", new_quantized)
_DEQUANTIZE = Op("dequantize", _dequantized)


def in_compute_type(name: str, weight: Parts, compute_dtype: object) -> Parts:
    """Quantises a plain weight if `compute_dtype` asks for that, or marks a 4-bit one."""
    if compute_dtype is None:
        return weight
    data = weight.data
    form = form_of(weight.packing)[0] if weight.packing else getattr(data, "dtype", None)
    require_compute_dtype(compute_dtype, name, form)
    if weight.packing:
        return Parts(*weight[:-1], in_fp8(weight.packing))
    if not isinstance(data, Tensor) or data.dim() < 2:
        return weight  # for the op to refuse by its name
    if weight.scale is None and data.dtype in modes.PLAIN_TYPES:
        return parts_of(name, quantize(data, block=(128, 128)))
    return weight


def require_pair(block: object) -> None:
    if not isinstance(block, (tuple, list)):
        raise TypeError(f"block is {block!r}, but must be a pair such as (1, 128)")
    if len(block) != 2:
        raise ValueError(f"block is {block!r}, but must be a pair such as (1, 128)")


def quantize(
    x: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    block: tuple[int | None, int | None] = (1, 128),
    power_of_two: bool = False,
) -> Quantized:
    """Casts `x` to FP8 or int8, with one fp32 scale for each block of its last two axes.

    `scale = max(amax, 1e-30) / largest value of dtype`, rounded up if `power_of_two`, and
    `data = x * (1 / scale)`. Each side of `block` is 1, 32, 64, 128, or None for the whole axis.
    """
    require_pair(block)
    mode = modes.choose("dtype", dtype, modes.QUANTIZED_TYPES, TypeError)
    data, scale = call(
        QUANTIZE,
        (
            x,
            mode + POWER_OF_TWO if power_of_two else mode,
            modes.choose("block[0]", block[0], _BLOCKS),
            modes.choose("block[1]", block[1], _BLOCKS),
        ),
    )
    return Quantized(data, scale)


def quantize_for(x: Tensor, data: Tensor, scale: Tensor | None) -> Quantized:
    """`x` in the type of a weight and in its blocks along K, as `linear` and `moe` cast it."""
    scale = with_unit_axes(scale, data.shape)
    count = 1 if scale is None or scale.dim() == 0 else scale.shape[-1]
    if count > 1:
        for side in reversed(BLOCK_SIDES):
            if block_count(data.shape[-1], side) == count:
                return quantize(x, data.dtype, block=(1, side))
    return quantize(x, data.dtype, block=(1, None))


def dequantize(q: Operand | Sparse24, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values that `q` stands for, computed in fp32 and rounded to `dtype`."""
    mode = modes.choose("dtype", dtype, modes.PLAIN_TYPES, TypeError)
    result: Tensor
    if isinstance(q, Sparse24):
        result = call(SPARSE_DEQUANTIZE, (q.data, q.scale, q.indices, mode))
    else:
        result = call(_DEQUANTIZE, (*parts_of("q", q), mode))
    return result
