"""Quantised modules under transformers' tensor and expert parallelism.

A module holds this rank's part of each matrix as ordinary tensors, since scales and packed codes do
not split as the values do. Its `shards` keep the empty distributed weights that tell which part.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MARK = "split_mark"


def _dtensors() -> Any:
    return importlib.import_module("torch.distributed.tensor")  # slow, and seldom needed


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_distributed(tensor) else tensor


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def as_distributed(part: Tensor, like: Any) -> Any:
    return _dtensors().DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def shard_of(weight: Any) -> Any:
    return as_distributed(weight.detach().to_local().to("meta"), weight)


def mark_as_split(module: Any, like: Any) -> None:
    """transformers sums the ranks' results only of experts that have a split parameter."""
    kinds = _dtensors()
    placements = [kinds.Shard(0) if hasattr(each, "dim") else each for each in like.placements]
    empty = torch.empty(0, dtype=torch.bool, device=like.device_mesh.device_type)
    mark = kinds.DTensor.from_local(empty, like.device_mesh, placements)
    module.register_parameter(MARK, torch.nn.Parameter(mark, requires_grad=False))


def own_indices(weight: Any) -> dict[int, Tensor]:
    """Along each axis that is split, counted from the last, the indices that this rank holds."""
    indices = {}
    for axis, size in enumerate(weight.shape if is_distributed(weight) else ()):
        own = torch.arange(size, device="cpu")
        for level, placement in enumerate(weight.placements):
            if hasattr(placement, "dim") and placement.dim % weight.dim() == axis:
                mesh = weight.device_mesh
                runs = own.chunk(getattr(placement, "split_factor", 1))
                rank, ranks = mesh.get_local_rank(level), mesh.size(level)
                steps = [-(-len(run) // ranks) for run in runs]
                own = torch.cat([r[rank * n : (rank + 1) * n] for r, n in zip(runs, steps)])
                indices[axis - weight.dim()] = own
    return indices


def own_part(values: Tensor, like: Any) -> Tensor:
    for axis, indices in own_indices(like).items():
        values = values.index_select(axis, indices.to(values.device))
    return values


def distributed_product(product: Callable[..., Tensor], x: Any, bias: Any, weight: Any) -> Any:
    """`linear` on a distributed input, which is what a layer gets while gradients are on."""
    kinds = _dtensors()
    axes = [getattr(placement, "dim", None) for placement in weight.placements]
    of_gradient = [
        kinds.Partial() if axis in (0, -2) else placement
        for axis, placement in zip(axes, x.placements)
    ]
    of_result = [
        kinds.Replicate() if axis is None else kinds.Partial() if axis % 2 else kinds.Shard(-1)
        for axis in axes
    ]
    part = product(x.to_local(grad_placements=of_gradient), None)
    like = torch.empty((*x.shape[:-1], weight.shape[0]), device="meta")
    y = kinds.DTensor.from_local(
        part, x.device_mesh, of_result, shape=like.shape, stride=like.stride()
    )
    return y if bias is None else y + bias.to(y.dtype)
