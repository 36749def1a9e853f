"""How a checkpoint stores one matrix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._base import modes
from ..._quantize.packed import Packed
from ..._quantize.quantized import block_count
from .. import matrices

FLOATS = tuple(modes.PLAIN_TYPES)
Tensors = Mapping[str, Tensor]  # by their names within the layer, such as "weight_scale"


class Expected(NamedTuple):
    """What a tensor must be like. Axes of size 1 do not count, and None allows anything."""

    dtypes: tuple[torch.dtype, ...] | None
    shape: tuple[int, ...] | None
    is_required: bool = True


UNUSED = Expected(None, None, False)


@dataclass(frozen=True)
class Scheme:
    CODES: ClassVar[str] = "weight"

    def expected(self, rows: int, depth: int) -> dict[str, Expected]:
        raise NotImplementedError

    def rebuilt(self) -> tuple[str, ...]:
        """The tensors that `encode` gives. The others are small, and kept as they were read."""
        raise NotImplementedError

    def decode(self, tensors: Tensors, rows: int, depth: int) -> Packed:
        """Of P layers, whose tensors are stacked. Only `rebuilt` ones are on the device yet."""
        raise NotImplementedError

    def encode(self, matrix: Packed, kept: Tensors) -> dict[str, Tensor]:
        """Of one layer."""
        raise NotImplementedError

    def stored_bits(self, dtype: torch.dtype) -> int:
        """For each element, in codes of this type."""
        return 4

    def contradicts(self, name: str, tensor: Tensor) -> bool:
        """Whether an `UNUSED` tensor would change the values."""
        return False

    def quantizes_input(self) -> bool:
        return False

    def input_scale(self, tensors: Tensors) -> Tensor | None:
        return None


@dataclass(frozen=True)
class Plain(Scheme):
    def expected(self, rows: int, depth: int) -> dict[str, Expected]:
        return {"weight": Expected((*FLOATS, torch.float64), (rows, depth))}

    def rebuilt(self) -> tuple[str, ...]:
        return ("weight",)

    def stored_bits(self, dtype: torch.dtype) -> int:
        return 8 * dtype.itemsize


def count_of(size: int, side: int | None) -> int:
    """None stands for the whole axis."""
    return 1 if side is None else block_count(size, side)


def in_known_blocks(
    terms: Tensor, rows: int, depth: int, block: tuple[int | None, int | None]
) -> Tensor:
    for axis, size, side in zip((-2, -1), (rows, depth), block):
        terms = matrices.in_known_blocks(terms, axis, size, side or size)
    return terms


def block_scales(
    matrix: Packed, block: tuple[int | None, int | None], groups: Tensor | None = None
) -> Tensor:
    """One matrix's scales for these blocks. `groups` may name each column's instead."""
    _, rows, depth = matrix.shape
    assert matrix.scale is not None
    scale, columns = matrix.scale[0], torch.arange(0, depth, block[1] or depth)
    if groups is not None:
        columns = torch.zeros_like(columns).scatter_(0, groups.long(), torch.arange(depth))
    if matrix.order is not None:
        columns = matrix.order[0].cpu()[columns]
    firsts = torch.arange(0, rows, block[0] or rows)
    scale = matrices.terms_at(scale, 0, firsts, matrices.side_of(scale.shape[0], rows))
    return matrices.terms_at(scale, 1, columns, matrices.side_of(scale.shape[1], depth))
