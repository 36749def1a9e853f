"""The ops that multiply two operands, and their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, bfloat16, int32

from .._base import modes
from .._base.modes import DTYPES, PLAIN_TYPES, TYPE_MASK
from .._base.op import Op
from .._quantize.operand import packed_parts, split
from .._quantize.packed import Packed, shape_in_elements

FRESH = modes.switch(0)  # `out` is new: `a` may be copied, and unused rows become zeros
ROWS_FIRST = modes.switch(1)  # the rows, not the batch, are the result's slowest axis
GATED = modes.switch(1)  # of a linear layer


def operands_of(a: Any, b: Any) -> tuple[Any, ...]:
    """The first arguments of `GEMM_FUSED` and `GROUPED_GEMM`."""
    left, a_scale = split("a", a)
    right, b_scale = split("b", b)
    packing = 0
    if isinstance(left, Packed):
        left, a_scale, zero_point, order, global_scale, packing = packed_parts("a", left, a_scale)
        if zero_point is not None or order is not None or global_scale is not None:
            raise TypeError(
                "a has a zero_point, an order or a global_scale, but only weights, as b, take one"
            )
    if isinstance(right, Packed):
        return (left, a_scale, packing, *packed_parts("b", right, b_scale))
    return left, a_scale, packing, right, b_scale, None, None, None, 0


def product_shape(a: Sequence[int], b: Sequence[int], axis: int = 0) -> Sequence[int]:
    """`axis` is that of b's rows."""
    shape = [*a]
    try:
        shape[-1] = b[axis]
    except IndexError:
        return a  # the core refuses these ranks
    return shape


def result_type(a: Tensor, a_scale: Any, b_scale: Any, mode: int) -> torch.dtype | None:
    """None stands for that of `a`."""
    if mode & TYPE_MASK:
        return DTYPES[mode & TYPE_MASK]
    if a_scale is None and a.dtype in PLAIN_TYPES:
        return None
    is_exact = a_scale is None and b_scale is None and not a.is_floating_point()
    return int32 if is_exact else bfloat16


def _usual(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, mode: int, bias: Any) -> Tensor:
    shape = product_shape(a.shape, b.shape)
    return a.new_empty(size=shape, dtype=result_type(a, a_scale, b_scale, mode))


def _general(axis: int) -> Any:
    def result(*arguments: Any) -> Tensor:
        a, a_scale, a_packing, b, b_scale, _, _, _, b_packing, mode = arguments[:10]
        a_shape = shape_in_elements(a, a_packing) if a_packing else a.shape
        b_shape = shape_in_elements(b, b_packing) if b_packing else b.shape
        dtype = result_type(a, a_scale, b_scale, mode)
        out: Tensor = a.new_empty(size=product_shape(a_shape, b_shape, axis), dtype=dtype)
        return out

    return result


def _batched(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, mode: int) -> Tensor:
    shape, dtype = product_shape(a.shape, b.shape, 1), result_type(a, a_scale, b_scale, mode)
    if mode & ROWS_FIRST and len(shape) == 3:
        return a.new_empty_strided(shape, (shape[2], shape[0] * shape[2], 1), dtype=dtype)
    return a.new_empty(size=shape, dtype=dtype)


def _k_grouped(
    a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, mode: int, block_ends: Tensor, c: Any
) -> Tensor:
    shape = [*block_ends.shape[:1], *a.shape[:1], *b.shape[:1]]
    return a.new_empty(size=shape, dtype=result_type(a, a_scale, b_scale, mode))


GEMM = Op("gemm", _usual)  # with few arguments, since each costs host time
GEMM_FUSED = Op("gemm_fused", _general(axis=0))
BATCHED_GEMM = Op("batched_gemm", _batched)
GROUPED_GEMM = Op("grouped_gemm", _general(axis=1))
GROUPED_GEMM_IN_RUNS = Op("grouped_gemm_in_runs")
K_GROUPED_GEMM = Op("k_grouped_gemm", _k_grouped)
K_GROUPED_GEMM_IN_SERIES = Op("k_grouped_gemm_in_series")
