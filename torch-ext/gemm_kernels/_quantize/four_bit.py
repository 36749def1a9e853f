"""Makes packed weights from floats, and stacks them as experts. Both are done once, in torch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base import modes
from .._base.transforms import refuse_hidden_derivatives
from .formats import FORMATS, WHOLE_ROW
from .packed import BLOCKS, Packed, column_major, group_of_each_block, pack, require_tensor, unpack
from .quantized import dequantize
from .rounding import AMAX_FLOOR, Rule, divided

_ROUNDED = {name: row for name, row in FORMATS.items() if row.round is not None}
# Rounding a piece takes up to 32 bytes for each of its elements.
_PIECES, _SMALLEST_PIECE = 32, 1024


def _levels(format: str, device: torch.device) -> Tensor:
    codes = torch.arange(1 << FORMATS[format].bits, device=device).to(torch.uint8)
    data = codes if len(codes) == 256 else codes[0::2] | codes[1::2] << 4
    return dequantize(Packed(data, format), torch.float32)


def _quantize_piece(
    weight: Tensor, format: str, size: int, round_groups: Rule, global_scale: Tensor | None
) -> Packed:
    depth = weight.shape[-1]
    padded = F.pad(weight.float(), (0, -depth % size)).contiguous()
    groups = padded.unflatten(-1, (padded.shape[-1] // size, size))
    if global_scale is not None:
        round_groups = partial(round_groups, global_scale=global_scale[..., None])
    elements, scale, zero_point = round_groups(groups, lambda: _levels(format, weight.device))
    if elements.dtype == torch.float8_e4m3fn:
        elements = elements.view(torch.uint8)
    return pack(
        elements.nan_to_num(0).to(torch.int16).flatten(-2)[..., :depth],
        format,
        scale=scale.squeeze(-1),
        zero_point=None if zero_point is None else zero_point.squeeze(-1),
    )


def _pieces(shape: torch.Size, size: int) -> Iterator[tuple[tuple[Any, ...], int, int]]:
    """An index of some rows of one matrix, and a range of whole groups of their columns."""
    elements = max(shape.numel() // _PIECES, _SMALLEST_PIECE)
    *experts, rows, depth = shape
    step = math.lcm(size, 2)  # so that a piece begins a byte
    width = max(elements // step, 1) * step
    height = max(elements // max(depth, 1), 1)
    for expert in itertools.product(*map(range, experts)):
        for row, col in itertools.product(range(0, rows, height), range(0, depth, width)):
            yield (*expert, slice(row, row + height)), col, col + width


def _as_stored(terms: Tensor) -> Tensor:
    """8-bit floats as bytes, since torch cannot copy or join them on every device."""
    return terms.view(torch.uint8) if terms.itemsize == 1 else terms


def _checked(weight: Tensor) -> Tensor:
    require_tensor("weight", weight, tuple(modes.PLAIN_TYPES))
    if weight.dim() not in (2, 3):
        raise ValueError(f"weight has shape {list(weight.shape)}, but must be [N, K] or [E, N, K]")
    refuse_hidden_derivatives((weight,))
    return weight.detach()


def _in_blocks(terms: Tensor | None, size: int, depth: int) -> Tensor | None:
    """The terms of groups, repeated for the largest blocks that the core takes."""
    if terms is None or size in BLOCKS or size >= depth:
        return terms
    blocks = group_of_each_block(torch.arange(depth, device=terms.device) // size)
    return _as_stored(terms)[..., blocks].view(terms.dtype)


def packed_by(
    weight: Tensor,
    format: str,
    size: int,
    round_groups: Rule,
    global_scale: Tensor | None = None,
) -> Packed:
    """Packs `weight` as `round_groups` rounds each `size` elements of a row, or with -1 all of it.

    The rule gets pieces of a matrix as `[rows, groups, size]`, with zeros after a row's end. It
    gives the elements or codes, which saturate, and scales and zero points as `[rows, groups, 1]`.
    A `global_scale` must broadcast to `[..., N, 1]`; the rule gets its rows as `[rows, 1, 1]`.
    """
    weight, per_byte = _checked(weight), 8 // modes.choose("format", format, _ROUNDED).bits
    depth = weight.shape[-1]
    size = max(depth, 1) if size == WHOLE_ROW else size
    modes.require_count("size", size)
    of_rows = None if global_scale is None else global_scale.expand(*weight.shape[:-1], 1)

    def rounded(rows: tuple[Any, ...], first: int, end: int) -> Packed:
        own = None if of_rows is None else of_rows[rows]
        return _quantize_piece(weight[rows][..., first:end], format, size, round_groups, own)

    whole = rounded((..., slice(0), slice(None)), 0, depth)  # for its types and widths
    data, scale, zero_point = (
        None if part is None else part.new_empty((*weight.shape[:-1], part.shape[-1]))
        for part in (whole.data, whole.scale, whole.zero_point)
    )
    for rows, first, end in _pieces(weight.shape, size):
        piece = rounded(rows, first, end)
        for target, part, start in (
            (data, piece.data, first // per_byte),
            (scale, piece.scale, first // size),
            (zero_point, piece.zero_point, first // size),
        ):
            if target is not None and part is not None:
                _as_stored(target)[rows][:, start : start + part.shape[-1]] = _as_stored(part)
    assert data is not None
    scale, zero_point = (_in_blocks(terms, size, depth) for terms in (scale, zero_point))
    return replace(whole, data=data, scale=scale, zero_point=zero_point, global_scale=global_scale)


def _finite_amax(weight: Tensor) -> Tensor:
    """Of each matrix, as `[..., 1, 1]`. What is not finite spoils only its own group."""
    amax = weight.new_full((*weight.shape[:-2], 1, 1), AMAX_FLOOR, dtype=torch.float32)
    for rows, first, end in _pieces(weight.shape, 1):
        largest = weight[rows][:, first:end].nan_to_num(0, 0, 0).abs().amax()
        amax[rows[:-1]].clamp_(min=largest.float())
    return amax


def quantize_packed(weight: Tensor, format: str, *, group_size: int | None = None) -> Packed:
    """Rounds `weight`, `[N, K]` or `[E, N, K]`, to a packed format, such as `"int4"` or `"nf4"`.

    Each `group_size` elements of a row share a scale: 16, 32, 64, 128, or -1 for the whole row. The
    default is the format's usual one: 128 for integers and e4m3, and 64 for NF4 and FP4. MXFP4
    takes only 32, and NVFP4 only 16.
    """
    weight, row = _checked(weight), modes.choose("format", format, _ROUNDED)
    size = row.default_group
    if group_size is not None:
        size = modes.choose("group_size", group_size, {group: group for group in row.groups})
    global_scale = divided(_finite_amax(weight), row.global_range) if row.global_range else None
    assert row.round is not None
    return packed_by(weight, format, size, row.round, global_scale)


def _describe(matrix: Packed) -> str:
    """All that matrices must share to be joined."""
    assert matrix.scale is not None
    zero_points = "" if matrix.zero_point is None else " and zero points"
    global_scale = "" if matrix.global_scale is None else " and a global scale"
    scales = f"{matrix.scale.dtype} scales {list(matrix.scale.shape)}{zero_points}{global_scale}"
    in_fp8 = "" if matrix.compute_dtype is None else ", multiplied in FP8"
    return f"{matrix.format} {list(matrix.shape)} on {matrix.data.device}, with {scales}{in_fp8}"


def _require_alike(experts: list[list[Any]]) -> None:
    if not experts or not experts[0]:
        raise ValueError("experts is empty, but must hold at least one matrix")
    for index, matrices in enumerate(experts):
        name = f"experts[{index}]"
        if len(matrices) != len(experts[0]):
            raise ValueError(f"{name} has {len(matrices)} parts, but experts[0] {len(experts[0])}")
        for matrix in matrices:
            if not isinstance(matrix, Packed):
                raise TypeError(f"{name} holds a {type(matrix).__name__}, but must hold Packed")
            rows = matrix.shape[:-1]
            if len(rows) != 1 or matrix.scale is None or matrix.scale.shape[:-1] != rows:
                raise ValueError(f"{name} must be [N, K], with scales for each row")
            if _describe(matrix) != _describe(experts[0][0]):
                raise ValueError(
                    f"{name} is {_describe(matrix)}, but must be like experts[0], "
                    f"{_describe(experts[0][0])}"
                )


def _order_of(name: str, matrices: list[Packed]) -> Tensor:
    first = matrices[0]
    unchanged = torch.arange(first.shape[-1], dtype=torch.int32, device=first.data.device)
    orders = [unchanged if matrix.order is None else matrix.order for matrix in matrices]
    if not all(torch.equal(order, orders[0]) for order in orders):
        raise ValueError(f"{name} has parts with different orders, but their rows must share one")
    return orders[0]


def _joined(parts: list[Tensor], experts: int) -> Tensor:
    rows = torch.cat(parts)
    return rows.unflatten(0, (experts, len(rows) // experts))


def _joined_terms(parts: list[Any], experts: int) -> Tensor | None:
    """Scales or zero points, which stay column-major if they were."""
    first = parts[0]
    if first is None:
        return None
    stack = _joined([_as_stored(part) for part in parts], experts)
    if first.mT.is_contiguous() and not first.is_contiguous():
        stack = column_major(stack)
    return stack.view(first.dtype)


def _joined_global_scales(matrices: list[Any], experts: int) -> Tensor | None:
    """One for each expert if that serves, and otherwise one for each row."""
    if matrices[0].global_scale is None:
        return None
    scales = [matrix.global_scale.reshape(-1, 1) for matrix in matrices]
    if len(matrices) > experts or any(len(scale) != 1 for scale in scales):
        scales = [scale.expand(matrices[0].shape[0], 1) for scale in scales]
    return _joined(scales, experts)


def stack_experts(experts: Sequence[Packed | Sequence[Packed]]) -> Packed:
    """Makes `[E, N, K]` of E matrices. An entry `(gate, up)` is first joined along its rows."""
    if not isinstance(experts, (tuple, list)):
        raise TypeError(f"experts has type {type(experts).__name__}, but must be a list")
    nested = [list(entry) if isinstance(entry, (tuple, list)) else [entry] for entry in experts]
    _require_alike(nested)
    matrices = [matrix for entry in nested for matrix in entry]
    order = None
    if any(matrix.order is not None for matrix in matrices):
        order = torch.stack([_order_of(f"experts[{i}]", entry) for i, entry in enumerate(nested)])
    along_k = [one if one.axis == -1 else pack(unpack(one), one.format) for one in matrices]
    return replace(
        along_k[0],
        data=_joined([_as_stored(matrix.data) for matrix in along_k], len(nested)),
        scale=_joined_terms([matrix.scale for matrix in matrices], len(nested)),
        zero_point=_joined_terms([matrix.zero_point for matrix in matrices], len(nested)),
        order=order,
        global_scale=_joined_global_scales(matrices, len(nested)),
        compute_dtype=matrices[0].compute_dtype,
    )
