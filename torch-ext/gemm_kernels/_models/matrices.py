"""Cuts and joins quantised matrices without changing a value.

Each is a `Packed` `[P, N, K]`, whose scales, zero points and global scales have three axes too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._quantize.formats import FORMATS
from .._quantize.packed import Packed, pack, unpack
from .._quantize.quantized import block_count

TERMS = ("scale", "zero_point", "global_scale")
_SIDES = (128, 64, 32, 16, 1)
_UNSIGNED = {"int4": ("uint4", 8), "int8": ("uint8", 128)}  # with the code that stands for zero
_SIGN_BITS = {8: 0x88, 128: 0x80}


def _as_bits(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Torch cannot index or join one-byte floats on every device."""
    if tensors[0].itemsize > 1 or tensors[0].dtype == torch.uint8:
        return function(*tensors)
    bits = (t.view(torch.uint8) for t in tensors)
    return function(*bits).view(tensors[0].dtype)


def mapped(matrix: Packed, function: Callable[[Tensor], Tensor], *fields: str) -> Packed:
    parts = {field: getattr(matrix, field) for field in fields}
    changed: dict[str, Any] = {k: _as_bits(function, v) for k, v in parts.items() if v is not None}
    return replace(matrix, **changed) if changed else matrix


def have_equal_bits(first: Tensor, second: Tensor) -> bool:
    pair = (t.to(first.device).contiguous().flatten().view(torch.uint8) for t in (first, second))
    return torch.equal(*pair)


def side_of(count: int, size: int) -> int:
    """How many of `size` elements each of `count` scales covers."""
    return max(size, 1) if count == 1 else next(s for s in _SIDES if block_count(size, s) == count)


def terms_at(terms: Tensor, axis: int, places: Tensor, side: int) -> Tensor:
    """The terms of the rows or columns at `places`, where each covers `side` of them."""
    index = places.to(terms.device) // side
    return _as_bits(lambda bits: bits.index_select(axis, index), terms)


def in_known_blocks(terms: Tensor, axis: int, size: int, side: int) -> Tensor:
    """Repeats terms whose blocks the products lack, for the largest that divide them."""
    if side >= size or side in _SIDES:
        return terms
    finer = next(s for s in _SIDES if side % s == 0)
    return terms_at(terms, axis, torch.arange(0, size, finer), side)


def _resampled(terms: Tensor, axis: int, size: int, count: int) -> Tensor:
    if terms.shape[axis] == count:
        return terms
    places = torch.arange(0, size, side_of(count, size), device=terms.device)
    return terms_at(terms, axis, places, side_of(terms.shape[axis], size))


def _by_rows(matrix: Packed) -> Packed:
    rows = matrix.shape[-2]
    return mapped(matrix, lambda terms: _resampled(terms, -2, rows, rows), *TERMS)


def compacted(matrix: Packed, *fields: str) -> Packed:
    """With one term for a whole matrix or a block of rows, where they all have the same."""
    rows = matrix.shape[-2]

    def coarsest(terms: Tensor) -> Tensor:
        for count in (1, *(block_count(rows, side) for side in _SIDES[:3])):
            if count >= terms.shape[-2]:
                break
            coarse = _resampled(terms, -2, rows, count)
            if torch.equal(_resampled(coarse, -2, rows, terms.shape[-2]), terms):
                return coarse
        return terms

    return mapped(matrix, coarsest, *fields)


def _order_of(matrix: Packed) -> Tensor:
    count, _, depth = matrix.shape
    unchanged = torch.arange(depth, dtype=torch.int32, device=matrix.data.device)
    return unchanged.expand(count, -1) if matrix.order is None else matrix.order


def _common_order(orders: Tensor) -> Tensor:
    """Of `[P, parts, K]`."""
    if not torch.equal(orders, orders[:, :1].expand_as(orders)):
        raise ValueError("their columns are grouped in different orders, but must share one")
    return orders[:, 0].contiguous()


def joined(matrices: Sequence[Packed], axis: int) -> Packed:
    """Along the stack, 0, or the rows, 1."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    matrices = [_by_rows(matrix) for matrix in matrices]
    fields: dict[str, Any] = {"data": torch.cat([matrix.data for matrix in matrices], axis)}
    for field in TERMS:
        parts = [getattr(matrix, field) for matrix in matrices]
        if parts[0] is not None:
            count = max(part.shape[-1] for part in parts)
            parts = [_resampled(part, -1, first.shape[-1], count) for part in parts]
            if len({part.dtype for part in parts}) > 1:
                parts = [part.float() for part in parts]
            fields[field] = _as_bits(lambda *bits: torch.cat(bits, axis), *parts)
    if any(matrix.order is not None for matrix in matrices):
        orders = [_order_of(matrix) for matrix in matrices]
        fields["order"] = _common_order(torch.stack(orders, 1)) if axis else torch.cat(orders)
    return replace(first, **fields)


def regrouped(matrix: Packed, count: int) -> Packed:
    """The same rows, as `count` matrices."""
    pieces = matrix.shape[0]
    if pieces == count:
        return matrix
    order = matrix.order
    if order is not None and count < pieces:
        order = _common_order(order.unflatten(0, (count, -1)))
    elif order is not None:
        order = order.repeat_interleave(count // pieces, 0)
    matrix = mapped(_by_rows(matrix), lambda t: t.reshape(count, -1, t.shape[-1]), "data", *TERMS)
    return replace(matrix, order=order)


def piece(matrix: Packed, index: int) -> Packed:
    return mapped(matrix, lambda t: t[index : index + 1], "data", "order", *TERMS)


def _group_size(matrix: Packed) -> int:
    assert matrix.scale is not None
    return side_of(matrix.scale.shape[-1], matrix.shape[-1])


def _largest_block(groups: Tensor) -> int:
    """In which these sorted columns share their terms."""
    places = torch.arange(len(groups), device=groups.device)
    return next(s for s in (len(groups), *_SIDES) if torch.equal(groups, groups[places // s * s]))


def _fillers(matrix: Packed, stored: Tensor) -> Tensor:
    """More stored columns, which bring each group to whole blocks of the size that costs least."""
    side = _group_size(matrix)
    groups = (stored // side).sort().values
    if _largest_block(groups) > 1:
        return stored[:0]
    present, counts = groups.unique_consecutive(return_counts=True)
    terms = (term for term in (matrix.scale, matrix.zero_point) if term is not None)
    block_bits = 8 * sum(term.itemsize for term in terms)

    def bits(block: int) -> int:
        blocks = int((counts + block - 1).div(block, rounding_mode="floor").sum())
        return blocks * (block * FORMATS[matrix.format].bits + block_bits)

    return (present * side).repeat_interleave(-counts % min(_SIDES, key=bits))


def _columns(matrix: Packed, indices: Tensor, fills: bool = False) -> Packed:
    """Of a single matrix. Groups that are cut unevenly get finer blocks."""
    wanted, side = _order_of(matrix)[0, indices], _group_size(matrix)
    if fills:
        wanted = torch.cat([wanted, _fillers(matrix, wanted)])
    stored, sources = wanted.sort(stable=True)
    block = _largest_block(stored // side)
    codes = pack(unpack(matrix).index_select(-1, stored), matrix.format)
    return replace(
        mapped(matrix, lambda t: terms_at(t, -1, stored[::block], side), "scale", "zero_point"),
        data=codes.data,
        padding=codes.padding,
        order=None if matrix.order is None else sources.argsort().int()[None],
    )


def selected(matrix: Packed, axis: int, indices: Tensor) -> Packed:
    """As `index_select`, with `axis` counted from the last."""
    indices = indices.to(matrix.data.device)
    if axis == -1:
        return joined([_columns(piece(matrix, i), indices) for i in range(matrix.shape[0])], 0)
    if axis == -2:
        return mapped(_by_rows(matrix), lambda t: t.index_select(1, indices), "data", *TERMS)
    return mapped(matrix, lambda t: t.index_select(0, indices), "data", "order", *TERMS)


def selected_with_fillers(matrix: Packed, axis: int, indices: Tensor) -> Packed:
    """As `selected` for a single matrix, but with more columns at the end, which must meet zeros.

    A part of K in activation order has uneven groups, and would need a scale for each element.
    """
    if axis != -1 or matrix.order is None:
        return selected(matrix, axis, indices)
    return _columns(matrix, indices.to(matrix.data.device), fills=True)


def as_signed(data: Tensor, bits: int, scale: Tensor) -> Packed:
    """Codes whose zero point is in the middle, so that products need not read it."""
    return Packed(data ^ _SIGN_BITS[1 << bits - 1], f"int{bits}", scale)


def as_unsigned(matrix: Packed) -> Packed:
    """With a zero point in the middle, in place of a sign."""
    if matrix.format not in _UNSIGNED:
        return matrix
    format, middle = _UNSIGNED[matrix.format]
    assert matrix.scale is not None
    points = torch.full_like(matrix.scale, middle, dtype=torch.uint8)
    return replace(matrix, data=matrix.data ^ _SIGN_BITS[middle], format=format, zero_point=points)
