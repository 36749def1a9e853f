"""Makes 2:4 sparse weights. This is done once for a weight, so torch's own operations serve."""

from __future__ import annotations

from typing import Optional, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.calls import without_backward
from .operand import split
from .packed import require_tensor
from .sparse import SPARSE_TYPES, Sparse24

_Weight = Union[Tensor, tuple[Tensor, Optional[Tensor]]]

_ELEMENTS_AT_ONCE = 1 << 22  # which bounds the temporaries
_BITS = {1: torch.int8, 2: torch.int16}


def _magnitudes(groups: Tensor, dtype: torch.dtype) -> Tensor:
    """Integers that order as the sizes of the elements with these bits do, with NaN on top."""
    if dtype == torch.int8:
        return groups.int().abs()
    return (groups & torch.iinfo(groups.dtype).max).int()


def _require_pattern(magnitudes: Tensor, first_row: int) -> None:
    counts = magnitudes.count_nonzero(-1)
    is_bad = counts > 2
    if is_bad.is_meta or not is_bad.any():
        return
    row, group = divmod(int(is_bad.flatten().byte().argmax()), counts.shape[1])
    raise ValueError(
        f"weight[{first_row + row}, {4 * group}:{4 * group + 4}] has {int(counts[row, group])} "
        "elements that are not zero, but 2:4 sparsity allows 2; pass prune=True to keep the largest"
    )


def _places_of_largest(magnitudes: Tensor) -> Tensor:
    """Two for each group, in rising order. Of equal elements the earlier wins."""
    keys = magnitudes * 4 + torch.arange(3, -1, -1, dtype=torch.int32, device=magnitudes.device)
    best = keys.amax(-1, keepdim=True)
    next_best = keys.masked_fill(keys == best, -1).amax(-1, keepdim=True)
    one, other = 3 - best % 4, 3 - next_best % 4
    return torch.cat([torch.minimum(one, other), torch.maximum(one, other)], -1)


def _packed(places: Tensor) -> Tensor:
    nibbles = (places[..., 0] + 4 * places[..., 1]).to(torch.uint8)
    nibbles = F.pad(nibbles, (0, nibbles.shape[1] % 2))
    return nibbles[:, ::2] + 16 * nibbles[:, 1::2]


def _require_weight(data: Tensor, scale: Tensor | None) -> None:
    require_tensor("weight", data, SPARSE_TYPES)
    if data.dim() != 2 or data.shape[1] % 4:
        raise ValueError(
            f"weight has shape {list(data.shape)}, but must be [N, K] with K a multiple of 4"
        )
    if scale is None:
        return
    require_tensor("weight.scale", scale)
    if data.itemsize > 1:
        raise TypeError(f"weight has dtype {data.dtype} and a scale, but only 8-bit data takes one")
    if scale.dim() == 2 and scale.shape[1] == data.shape[1] > 0:
        raise ValueError(
            f"weight.scale has shape {list(scale.shape)}, a scale for each column, but with 2:4 "
            "sparsity a block must span 32 or more"
        )


def sparsify_24(weight: _Weight, *, prune: bool = False) -> Sparse24:
    """Stores `weight` `[N, K]` as two of each four columns, for `gemm` and `linear`.

    It is bf16, fp16, or FP8 or int8 with or without scales, which stay as they are. A group with
    more than two elements that are not zero is an error, unless `prune` asks to keep its two of
    the largest magnitude. Only that check waits for the GPU.
    """
    data, scale = split("weight", weight)
    _require_weight(data, scale)
    rows, depth = data.shape
    bits = data.detach().view(_BITS[data.itemsize])
    kept = bits.new_empty((rows, depth // 2))
    indices = bits.new_empty((rows, (depth + 7) // 8), dtype=torch.uint8)
    height = max(_ELEMENTS_AT_ONCE // max(depth, 1), 1)
    for first in range(0, rows, height):
        groups = bits[first : first + height].unflatten(1, (depth // 4, 4))
        magnitudes = _magnitudes(groups, data.dtype)
        if not prune:
            _require_pattern(magnitudes, first)
        places = _places_of_largest(magnitudes)
        kept[first : first + height] = groups.gather(-1, places.long()).flatten(1)
        indices[first : first + height] = _packed(places)
    values = kept.view(data.dtype)
    if torch.is_grad_enabled():
        values = without_backward(values, [data])
    return Sparse24(values, indices, scale)
