"""Gathers and scatters slices."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._base.op import Op
from ._shared import require_dim, require_tensor, run


def _selected(input: Tensor, dim: int, index: Tensor) -> Tensor:
    shape = list(input.shape)
    if -len(shape) <= dim < len(shape):
        shape[dim] = index.numel()
    return input.new_empty(size=shape)


def _copied(input: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(input)


_SELECT = Op("index_select", _selected)
_COPY = Op("index_copy", _copied)


def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The slices along `dim` that `index` names. One that does not exist gives zeros."""
    require_dim(dim)
    return run(_SELECT, (input, dim, index), out)


def index_copy(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`input`, with slice `i` of `source` in place of its slice `index[i]`.

    An index outside `input` is skipped, and of equal ones the last counts. `out=input` writes only
    those slices.
    """
    require_tensor("input", input)
    require_dim(dim)
    return run(_COPY, (None if out is input else input, dim, index, source), out)
