"""Weights with 2:4 sparsity: their stored form, and the whole matrix that it stands for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._base.modes import DTYPES, FP8_TYPES, TYPE_MASK
from .._base.op import Op
from .packed import require_tensor

SPARSE_TYPES = (torch.bfloat16, torch.float16, *FP8_TYPES, torch.int8)


@dataclass(frozen=True, eq=False)
class Sparse24:
    """A weight `[N, K]` that keeps two of each four columns. `sparsify_24` makes one.

    `data` is `[N, K / 2]`: the kept elements in order. `indices` is uint8 `[N, ceil(K / 8)]`, with
    two bits for each of them, its place among its four, from each byte's least significant bit.
    `scale` is that of the whole matrix, as in a `Quantized`.
    """

    data: Tensor
    indices: Tensor
    scale: Tensor | None = None

    def __post_init__(self) -> None:
        require_tensor("data", self.data, SPARSE_TYPES)
        require_tensor("indices", self.indices, (torch.uint8,))
        if self.scale is not None:
            require_tensor("scale", self.scale)

    @property
    def shape(self) -> torch.Size:
        """Of the whole matrix."""
        return torch.Size(_whole_shape(self.data))

    def to(self, device: torch.device | str | int) -> Sparse24:
        """The same, with every tensor on `device`."""
        scale = None if self.scale is None else self.scale.to(device=device)
        return Sparse24(self.data.to(device=device), self.indices.to(device=device), scale)


def _whole_shape(data: Tensor) -> list[int]:
    return [*data.shape[:-1], *[2 * size for size in data.shape[-1:]]]


def _dequantized(data: Tensor, scale: Any, indices: Tensor, mode: int) -> Tensor:
    return data.new_empty(size=_whole_shape(data), dtype=DTYPES[mode & TYPE_MASK])


SPARSE_DEQUANTIZE = Op("sparse_dequantize", _dequantized)
