"""Makes 4-bit weights from floats, and stacks them as experts. Both are done once, in torch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base import modes
from .._base.transforms import refuse_hidden_derivatives
from .formats import FORMATS, WHOLE_ROW
from .packed import Packed, column_major, pack, require_tensor, unpack
from .quantized import dequantize

_ROUNDED = {name: row for name, row in FORMATS.items() if row.round is not None}
# Rounding a piece takes up to 32 bytes for each of its elements.
_PIECES, _SMALLEST_PIECE = 32, 1024


def _levels(format: str, device: torch.device) -> Tensor:
    return dequantize(pack(torch.arange(16, device=device), format), torch.float32)


def _quantize_piece(weight: Tensor, format: str, size: int) -> Packed:
    depth = weight.shape[-1]
    padded = F.pad(weight.float(), (0, -depth % size)).contiguous()
    groups = padded.unflatten(-1, (padded.shape[-1] // size, size))
    round_groups = FORMATS[format].round
    assert round_groups is not None
    elements, scale, zero_point = round_groups(groups, lambda: _levels(format, weight.device))
    return pack(
        elements.nan_to_num(0).to(torch.int8).flatten(-2)[..., :depth],
        format,
        scale=scale.squeeze(-1),
        zero_point=None if zero_point is None else zero_point.squeeze(-1),
    )


def _pieces(shape: torch.Size, size: int) -> Iterator[tuple[tuple[Any, ...], int, int]]:
    """An index of some rows of one matrix, and a range of whole groups of their columns."""
    elements = max(shape.numel() // _PIECES, _SMALLEST_PIECE)
    *experts, rows, depth = shape
    width = max(elements // size, 1) * size
    height = max(elements // max(depth, 1), 1)
    for expert in itertools.product(*map(range, experts)):
        for row, col in itertools.product(range(0, rows, height), range(0, depth, width)):
            yield (*expert, slice(row, row + height)), col, col + width


def _as_stored(terms: Tensor) -> Tensor:
    """e8m0 as bytes, since torch cannot copy or join it on every device."""
    return terms.view(torch.uint8) if terms.itemsize == 1 else terms


def quantize_packed(weight: Tensor, format: str, *, group_size: int | None = None) -> Packed:
    """Rounds `weight`, `[N, K]` or `[E, N, K]`, to a 4-bit format, such as `"int4"` or `"nf4"`.

    Each `group_size` elements of a row share a scale: 32, 64, 128, or -1 for the whole row. The
    default is the format's usual one: 128 for integers, 64 for NF4, and 32 for MXFP4, which takes
    no other.
    """
    require_tensor("weight", weight, tuple(modes.PLAIN_TYPES))
    row = modes.choose("format", format, _ROUNDED)
    size = row.default_group
    if group_size is not None:
        size = modes.choose("group_size", group_size, {group: group for group in row.groups})
    if weight.dim() not in (2, 3):
        raise ValueError(f"weight has shape {list(weight.shape)}, but must be [N, K] or [E, N, K]")
    refuse_hidden_derivatives((weight,))
    weight, depth = weight.detach(), weight.shape[-1]
    size = max(depth, 1) if size == WHOLE_ROW else size
    whole = _quantize_piece(weight[..., :0, :], format, size)  # for its types and widths
    data, scale, zero_point = (
        None if part is None else part.new_empty((*weight.shape[:-1], part.shape[-1]))
        for part in (whole.data, whole.scale, whole.zero_point)
    )
    for rows, first, end in _pieces(weight.shape, size):
        piece = _quantize_piece(weight[rows][:, first:end], format, size)
        for target, part, start in (
            (data, piece.data, first // 2),
            (scale, piece.scale, first // size),
            (zero_point, piece.zero_point, first // size),
        ):
            if target is not None and part is not None:
                _as_stored(target)[rows][:, start : start + part.shape[-1]] = _as_stored(part)
    assert data is not None
    return replace(whole, data=data, scale=scale, zero_point=zero_point)


def _describe(matrix: Packed) -> str:
    """All that matrices must share to be joined."""
    assert matrix.scale is not None
    zero_points = "" if matrix.zero_point is None else " and zero points"
    scales = f"{matrix.scale.dtype} scales {list(matrix.scale.shape)}{zero_points}"
    return f"{matrix.format} {list(matrix.shape)} on {matrix.data.device}, with {scales}"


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
        data=_joined([matrix.data for matrix in along_k], len(nested)),
        scale=_joined_terms([matrix.scale for matrix in matrices], len(nested)),
        zero_point=_joined_terms([matrix.zero_point for matrix in matrices], len(nested)),
        order=order,
    )
