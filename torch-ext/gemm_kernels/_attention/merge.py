"""Joins attention over disjoint sets of keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.calls import call
from .._base.op import Op


def _results(outputs: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    shape = outputs.shape[1:]
    return outputs.new_empty(size=shape), outputs.new_empty(size=shape[:-1], dtype=torch.float32)


MERGE = Op("merge_attention", _results)


def _stacked(name: str, parts: Any) -> Any:
    if not isinstance(parts, (list, tuple)):
        return parts
    if not all([isinstance(part, Tensor) for part in parts]):
        raise TypeError(f"{name} must hold only tensors")
    forms = [(part.shape, part.dtype, part.device) for part in parts]
    if not forms or any([form != forms[0] for form in forms]):
        raise ValueError(f"{name} holds {forms}, but must hold tensors that are all alike")
    return torch.stack(parts)


def merge_attention(
    outputs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The output and the lse of attention over all the parts' keys.

    Each argument is a list of the parts' results, or those stacked along a first axis.
    """
    output, lse = call(MERGE, (_stacked("outputs", outputs), _stacked("lses", lses)))
    return output, lse
