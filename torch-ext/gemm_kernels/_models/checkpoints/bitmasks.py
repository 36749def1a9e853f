"""compressed-tensors' 2:4 layout: the kept values, a bit for each element, and the shape.

The files show each such matrix as the whole tensor that it stands for, so every scheme reads it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FORMAT = "sparse-24-bitmask"
_Header = tuple[tuple[int, ...], torch.dtype]


class Bitmasked(NamedTuple):
    """The keys of one matrix."""

    compressed: str
    bitmask: str
    shape: str


def may_have_bitmasks(settings: Any) -> bool:
    """Under any sparse format, lest a wrong one leave layers with random weights."""
    return _sparse_format(settings) is not None


def _sparse_format(settings: Any) -> Any:
    sparsity = settings.get("sparsity_config") if isinstance(settings, dict) else None
    return sparsity.get("format", "dense") if sparsity and isinstance(sparsity, dict) else None


def is_only_sparse(settings: Any) -> bool:
    """Whether the checkpoint is a plain one, once its zeros are back."""
    return (
        _sparse_format(settings) in (_FORMAT, "dense")
        and settings["quant_method"] == "compressed-tensors"
        and not any(map(settings.get, ("config_groups", "transform_config", "moe_sparsity_config")))
    )


def with_zeros_stored(settings: Any) -> Any:
    """The settings of the same checkpoint with whole matrices, which is how it is saved again."""
    if _sparse_format(settings) != _FORMAT:
        return settings
    return {**settings, "sparsity_config": {**settings["sparsity_config"], "format": "dense"}}


def whole_matrices(headers: Mapping[str, _Header]) -> dict[str, tuple[_Header, Bitmasked]]:
    """By the key that each would have."""
    split = (key.rpartition(".") for key in headers)
    found: dict[str, tuple[_Header, Bitmasked]] = {}
    for stem in dict.fromkeys(stem for stem, _, name in split if name in Bitmasked._fields[:2]):
        keys = Bitmasked(*(f"{stem}.{name}" for name in Bitmasked._fields))
        if missing := [key for key in keys if key not in headers]:
            raise ValueError(f"the checkpoint lacks {missing[0]}, which a 2:4 sparse layer needs")
        if f"{stem}.weight" in headers:
            raise ValueError(f"the checkpoint has both {stem}.weight and {keys.compressed}")
        shape, dtype = headers[keys.compressed]
        if len(shape) != 2 or shape[1] % 2:
            raise ValueError(f"{keys.compressed} has shape {list(shape)}, but must be [N, K / 2]")
        wanted = shape[0], math.ceil(shape[1] / 4)
        if headers[keys.bitmask] != (wanted, torch.uint8):
            given, kind = headers[keys.bitmask]
            raise ValueError(
                f"{keys.bitmask} is {kind} {list(given)}, but must be torch.uint8 {list(wanted)} "
                f"beside {keys.compressed}"
            )
        found[f"{stem}.weight"] = ((shape[0], 2 * shape[1]), dtype), keys
    return found


def expanded(keys: Bitmasked, values: Tensor, bitmask: Tensor, shape: Tensor) -> Tensor:
    rows, depth = len(values), 2 * values.shape[1]
    if shape.flatten().tolist() != [rows, depth]:
        raise ValueError(
            f"{keys.shape} holds {shape.flatten().tolist()}, but {keys.compressed} has half of "
            f"{[rows, depth]}"
        )
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=bitmask.device)
    is_kept = (bitmask[..., None] & bits).bool().flatten(1)[:, :depth]
    is_bad = is_kept.unflatten(1, (depth // 4, 4)).sum(-1, dtype=torch.uint8) != 2
    if is_bad.any():
        row, group = divmod(int(is_bad.flatten().byte().argmax()), depth // 4)
        raise ValueError(
            f"{keys.bitmask} does not keep two of columns {4 * group} to {4 * group + 3} "
            f"in row {row}"
        )
    # torch cannot scatter FP8.
    movable = values.view(torch.uint8) if values.itemsize == 1 else values
    return movable.new_zeros(rows, depth).masked_scatter_(is_kept, movable).view(values.dtype)
