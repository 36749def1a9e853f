"""Turns DeepGEMM's arguments into the native ones, and native errors into its terms."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Optional, TypeVar, cast

import torch
from torch import Tensor

from .._base.modes import FP8_TYPES, PLAIN_TYPES
from .._quantize.operand import split
from .._quantize.packed import require_tensor, with_unit_axes
from .._quantize.quantized import block_count

Pair = tuple[Tensor, Optional[Tensor]]
Recipe = Optional[Sequence[int]]
Function = TypeVar("Function", bound=Callable[..., Any])

FP8, BF16, PLAIN = tuple(FP8_TYPES), (torch.bfloat16,), tuple(PLAIN_TYPES)

# Keywords that other releases of DeepGEMM spell differently.
_SPELLINGS = {"m_indices": "grouped_layout", "ks_tensor": "grouped_layout", "ks_cpu": "ks"}
_NAMES = {
    "out": "d",
    "counts": "masked_m",
    "row_groups": "grouped_layout",
    "offsets": "grouped_layout",
}


def in_its_terms(error: Exception, names: dict[str, str]) -> Exception:
    """The same error, with DeepGEMM's names for the arguments."""
    return type(error)(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)))


def product(function: Function) -> Function:
    """As in DeepGEMM, autograd does not see the call."""

    @functools.wraps(function)
    def adapted(*arguments: Any, **keywords: Any) -> Any:
        keywords = {_SPELLINGS.get(key, key): value for key, value in keywords.items()}
        try:
            if not torch.is_grad_enabled():
                return function(*arguments, **keywords)
            with torch.no_grad():
                return function(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            raise in_its_terms(error, _NAMES) from None

    return cast(Function, adapted)


def named(name: str, function: Function) -> Function:
    function.__name__ = function.__qualname__ = name
    return product(function)


def tensor(name: str, value: Any, rank: int | None = None) -> Tensor:
    require_tensor(name, value)
    if rank is not None and value.dim() != rank:
        raise ValueError(f"{name} has shape {list(value.shape)}, but must have {rank} axes")
    return cast(Tensor, value)


def operand(
    name: str,
    value: object,
    dtypes: Sequence[torch.dtype],
    rank: int | None,
    transposed: bool = False,
) -> Pair:
    """The data and the scale, with their last two axes swapped if `transposed`."""
    data, scale = split(name, value)
    if tensor(name, data, rank).dtype not in dtypes:
        raise TypeError(
            f"{name} has dtype {data.dtype}, but must be {' or '.join(map(str, dtypes))}"
        )
    if scale is not None:
        tensor(name + ".scale", scale)
    if transposed:
        data = data.mT
        if scale is not None and scale.dim() == data.dim():
            scale = scale.mT
    return data, with_unit_axes(scale, data.shape)


def require_two_sizes(name: str, block: Sequence[int]) -> None:
    if len(block) != 2 or min(block) < 1:
        raise ValueError(
            f"the recipe gives {name} the block {tuple(block)}, but it needs two sizes"
        )


def require_block(name: str, shape: Sequence[int], scale: Tensor, block: Sequence[int]) -> None:
    require_two_sizes(name, block)
    wanted = [*shape[:-2], *map(block_count, shape[-2:], block)]
    if list(scale.shape) != wanted:
        raise ValueError(
            f"{name} has shape {list(scale.shape)}, but the recipe's blocks of {block[0]} x "
            f"{block[1]} need {wanted} for data of shape {list(shape)}, with K last"
        )
