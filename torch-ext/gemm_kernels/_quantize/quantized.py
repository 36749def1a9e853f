"""FP8 and int8 operands: making them, undoing them, and taking them apart for an op."""

from __future__ import annotations

from typing import Any, NamedTuple, Optional, Union

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._ops import ops
from .packed import Packed, parts_of, with_unit_axes

_quantize = ops.quantize.default
_dequantize = ops.dequantize.default
BLOCK_SIDES = (1, 32, 64, 128)
_BLOCKS: modes.Codes = {**{side: side for side in BLOCK_SIDES}, None: -1}


class Quantized(NamedTuple):
    """Stands for `data * scale`. The scale's shape tells which block each of its values covers."""

    data: Tensor
    scale: Tensor


Operand = Union[Tensor, Packed, tuple[Tensor, Optional[Tensor]]]


def split(name: str, operand: Any) -> Any:
    """The data and the scale, which may be None. The op checks that they are tensors."""
    if not isinstance(operand, (tuple, list)):
        return operand, None
    if len(operand) != 2:
        raise TypeError(
            f"{name} is a {type(operand).__name__} of length {len(operand)}, "
            "but must be a tensor or a (data, scale) pair"
        )
    return operand


def product_arguments(a: Any, b: Any, mode: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """What a product's op takes first, and what it takes last if an operand is packed."""
    (a, a_scale), (b, b_scale) = split("a", a), split("b", b)
    if not isinstance(a, Packed) and not isinstance(b, Packed):
        return (a, a_scale, b, b_scale, mode), ()
    a, a_scale, a_zero_point, a_order, first = parts_of("a", a, a_scale)
    b, b_scale, zero_point, order, second = parts_of("b", b, b_scale)
    if a_zero_point is not None or a_order is not None:
        raise TypeError("a has a zero_point or an order, but only 4-bit weights, as b, take one")
    mode += (first << modes.FIRST_PACKING) + (second << modes.SECOND_PACKING)
    return (a, a_scale, b, b_scale, mode), (zero_point, order)


def split_weight(name: str, weight: Any, compute_dtype: object) -> Any:
    """Like `split`, but quantises a plain weight if `compute_dtype` asks for that."""
    data, scale = split(name, weight)
    if compute_dtype is None:
        return data, scale
    if compute_dtype != torch.float8_e4m3fn:
        raise TypeError(
            f"compute_dtype is {compute_dtype!r}, but must be torch.float8_e4m3fn or None"
        )
    form = data.format if isinstance(data, Packed) else getattr(data, "dtype", None)
    if isinstance(data, Packed) or form in (torch.float8_e5m2, torch.int8):
        raise TypeError(
            f"compute_dtype is {compute_dtype}, but {name} is already {form}; pass None"
        )
    if not isinstance(data, Tensor) or data.dim() < 2:
        return data, scale  # for the op to refuse by its name
    if scale is None and data.dtype in modes.PLAIN_TYPES:
        return quantize(data, block=(128, 128))
    return data, scale


def block_count(size: int, side: int) -> int:
    return (size + side - 1) // side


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
        _quantize,
        x,
        mode + modes.VARIANT if power_of_two else mode,
        modes.choose("block[0]", block[0], _BLOCKS),
        modes.choose("block[1]", block[1], _BLOCKS),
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


def dequantize(q: Operand, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values that `q` stands for, computed in fp32 and rounded to `dtype`."""
    mode = modes.choose("dtype", dtype, modes.PLAIN_TYPES, TypeError)
    data, scale, zero_point, order, packing = parts_of("q", *split("q", q))
    mode += packing << modes.SECOND_PACKING
    result: Tensor = call(_dequantize, data, scale, mode, zero_point, order)
    return result
