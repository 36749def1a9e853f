"""FP8 operands: making them, undoing them, and taking them apart for an op."""

from __future__ import annotations

from typing import Any, NamedTuple, Optional, Union

import torch
from torch import Tensor

from . import _modes
from ._calls import call
from ._ops import ops

_quantize = ops.quantize.default
_dequantize = ops.dequantize.default
_BLOCKS = {1: 1, 32: 32, 64: 64, 128: 128, None: -1}


class Quantized(NamedTuple):
    """Stands for `data * scale`. The scale's shape tells which block each of its values covers."""

    data: Tensor
    scale: Tensor


Operand = Union[Tensor, tuple[Tensor, Optional[Tensor]]]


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


def split_weight(name: str, weight: Any, compute_dtype: object) -> Any:
    """Like `split`, but quantises a plain weight if `compute_dtype` asks for that."""
    data, scale = split(name, weight)
    if compute_dtype is None:
        return data, scale
    if compute_dtype != torch.float8_e4m3fn:
        raise TypeError(
            f"compute_dtype is {compute_dtype!r}, but must be torch.float8_e4m3fn or None"
        )
    if not isinstance(data, Tensor) or data.dim() < 2:
        return data, scale  # for the op to refuse by its name
    if data.dtype == torch.float8_e5m2:
        raise TypeError(
            f"compute_dtype is {compute_dtype}, but {name} is already {data.dtype}; pass None"
        )
    if scale is None and data.dtype in _modes.PLAIN_TYPES:
        return quantize(data, block=(128, 128))
    return data, scale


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
    """Casts `x` to FP8, with one fp32 scale for each block of its last two axes.

    `scale = max(amax, 1e-30) / largest value of dtype`, rounded up if `power_of_two`, and
    `data = x * (1 / scale)`. Each side of `block` is 1, 32, 64, 128, or None for the whole axis.
    """
    require_pair(block)
    mode = _modes.choose("dtype", dtype, _modes.FP8_TYPES, TypeError)
    data, scale = call(
        _quantize,
        x,
        mode + _modes.VARIANT if power_of_two else mode,
        _modes.choose("block[0]", block[0], _BLOCKS),
        _modes.choose("block[1]", block[1], _BLOCKS),
    )
    return Quantized(data, scale)


def dequantize(q: Operand, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`data * scale`, computed in fp32 and rounded to `dtype`."""
    mode = _modes.choose("dtype", dtype, _modes.PLAIN_TYPES, TypeError)
    result: Tensor = call(_dequantize, *split("q", q), mode)
    return result
