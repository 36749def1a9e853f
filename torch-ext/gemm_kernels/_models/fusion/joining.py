"""Lays the weights of linear layers that share an input end to end, so that they are one product.

The modules keep their own tensors, which become parts of the joined memory. Nothing else holds that
memory, so it goes when they are cast, moved or replaced.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import is_scale
from .reading import is_ordinary

_BLOCK_ROWS = (1, 32, 64, 128)


def _whole_storage(tensor: Tensor) -> Any:
    storage = tensor.untyped_storage()
    return getattr(storage, "whole", storage)


def _already_joined(parts: Sequence[Tensor]) -> Tensor | None:
    first, storage = parts[0], _whole_storage(parts[0])
    address, rows = first.data_ptr(), 0
    for part in parts:
        follows = part.data_ptr() == address + rows * first.stride(0) * first.itemsize
        if not follows or part.stride() != first.stride() or _whole_storage(part) is not storage:
            return None
        rows += len(part)
    offset = (address - storage.data_ptr()) // first.itemsize
    whole: Tensor = first.new_empty(0).set_(
        storage, offset, (rows, *first.shape[1:]), first.stride()
    )
    return whole


def _is_sole_owner(tensor: Tensor) -> bool:
    """Others that hold its memory, as an optimizer's flat buffer does, must keep reaching it."""
    storage = tensor.untyped_storage()
    holders = torch._C._storage_Use_Count(storage._cdata) - 1  # less `storage` itself
    is_shared = storage.device.type == "cpu" and storage.is_shared()  # type: ignore[no-untyped-call]
    return holders == 1 and storage.nbytes() == tensor.nbytes and not is_shared


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    """A copy that keeps column-major scales so."""
    first, sizes = parts[0], [len(part) for part in parts]
    if first.is_contiguous():
        whole = first.new_empty((sum(sizes), *first.shape[1:]))
    else:
        whole = first.new_empty((first.shape[1], sum(sizes))).mT
    for place, part in zip(whole.split(sizes), parts):
        place.view(_bits(part).dtype).copy_(_bits(part))
    return whole


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _join_in_place(parts: Sequence[Tensor]) -> Tensor:
    with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
        whole = _stacked(parts)
        storage = whole.untyped_storage()
        for part, place in zip(parts, whole.split([len(part) for part in parts])):
            if whole.is_contiguous():
                # Libraries that save a model take tensors of one storage for tied, and drop them.
                start = place.storage_offset() * place.itemsize
                own = storage[start : start + place.nbytes]
                own.whole = storage
                place = whole.new_empty(0).set_(own, 0, place.shape, place.stride())
            part.data = place
    return whole


def _block_rows(term: Tensor, rows: int) -> int:
    return next((side for side in _BLOCK_ROWS if -(-rows // side) == len(term)), rows)


def _lines_up(name: str, terms: Sequence[Tensor], rows: Sequence[int]) -> bool:
    """Whether the blocks of each part start where those of the whole would."""
    if terms[0].dim() == 0:
        return False
    side = _block_rows(terms[0], rows[0])
    counts = [-(-count // side) for count in rows]
    is_whole = all(count % side == 0 for count in rows[:-1])
    sides = (1,) if name == "weight_global_scale" else _BLOCK_ROWS
    return side in sides and is_whole and counts == [len(term) for term in terms]


def _for_each_row(term: Tensor, rows: int) -> Tensor:
    term = term.reshape(-1, 1) if term.dim() < 2 else term
    return _bits(term).repeat_interleave(_block_rows(term, rows), 0)[:rows].view(term.dtype)


def _tensors_of(module: Any) -> dict[str, Tensor]:
    both = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in both.items() if tensor is not None}


def _form_of(module: Any, tensors: dict[str, Tensor]) -> tuple[Any, ...]:
    kinds = [(name, t.dtype, t.device, t.dim(), t.shape[1:]) for name, t in tensors.items()]
    return type(module), *map(module.__dict__.get, ("forms", "block_size", "product_dtype")), kinds


def joined(modules: Sequence[Any], copies: list[Tensor]) -> Any | None:
    """A stand-in of the modules' class that has the rows of all, or None if they do not fit.

    Scales that cannot be joined as they are get a copy for each row, which `copies` is told of.
    """
    each = [_tensors_of(module) for module in modules]
    form = _form_of(modules[0], each[0])
    if (
        any(_form_of(module, tensors) != form for module, tensors in zip(modules, each))
        or any(name in each[0] for name in ("weight_order", "activation_scale"))
        or not all(is_ordinary(tensor) for tensors in each for tensor in tensors.values())
    ):
        return None
    rows = [len(tensors["weight"]) for tensors in each]
    groups = {name: [tensors[name] for tensors in each] for name in each[0]}
    if not all(name in ("weight", "bias") or is_scale(name) for name in groups):
        return None
    in_place = {name: parts for name, parts in groups.items() if _lines_up(name, parts, rows)}
    wholes = {name: _already_joined(parts) for name, parts in in_place.items()}
    for name in ("weight", "bias"):
        if name in wholes and wholes[name] is None and not all(map(_is_sole_owner, groups[name])):
            return None
    for name, parts in groups.items():
        if name not in in_place:
            wholes[name] = copy = _stacked([*map(_for_each_row, parts, rows)])
            copies.append(copy)
        elif wholes[name] is None:
            wholes[name] = _join_in_place(parts)
    whole = object.__new__(type(modules[0]))
    whole.__dict__.update(modules[0].__dict__)
    whole.__dict__["_buffers"] = {**modules[0]._parameters, **modules[0]._buffers, **wholes}
    whole.__dict__["_parameters"] = {}
    return whole
