"""Turns a quantised module back into the plain one that it stands for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from . import parallel, survey
from .base import frozen, is_scale


@dataclass
class Removed:
    """All that `make_plain` took from a module."""

    kind: type
    fields: dict[str, Any]
    codes: dict[str, Tensor]
    terms: dict[str, Tensor | None]
    holders: int = 0  # how many merged adapters need the module to stay plain


def make_plain(
    module: Any, weights: dict[str, Tensor] | None = None, trainable: bool = False
) -> Removed:
    """With its own values, except for the matrices in `weights`."""
    names, given = module.MATRICES, weights or {}
    values = {name: given[name] if name in given else module.plain_weight(name) for name in names}
    kind = module.plain_class or nn.Linear
    is_transposed, shards = module.plain_is_transposed, module.shards or {}
    terms = {name: getattr(module, name) for name in (*module._parameters, *module._buffers)}
    removed = Removed(
        type(module),
        {name: vars(module).pop(name) for name in module.FIELDS if name in vars(module)},
        {name: getattr(module, name) for name in names},
        {name: tensor for name, tensor in terms.items() if is_scale(name)},
    )
    for name in removed.terms:
        delattr(module, name)
    module._parameters.pop(parallel.MARK, None)
    module.__class__ = kind
    if is_transposed:
        module.is_transposed = True
    for name, weight in values.items():
        weight = weight.mT.contiguous() if is_transposed else weight
        weight = parallel.as_distributed(weight, shards[name]) if name in shards else weight
        setattr(module, name, nn.Parameter(weight, requires_grad=trainable))
    survey.set_forward(module, kind.forward)
    return removed


def restore(module: Any, removed: Removed) -> None:
    """Undoes `make_plain`, on the device and in the type that the module has by now."""
    plain = getattr(module, next(iter(removed.codes)))
    module.__class__ = removed.kind
    vars(module).update(removed.fields, compute_dtype=plain.dtype)
    if module.plain_is_transposed:
        module.is_transposed = False
    for name, codes in removed.codes.items():
        setattr(module, name, frozen(codes.to(plain.device)))
    if module.shards and "down_proj" in module.shards:
        parallel.mark_as_split(module, module.shards["down_proj"])
    for name, term in removed.terms.items():
        module.register_buffer(name, None if term is None else term.to(plain.device))
    survey.set_forward(module, type(module).forward)
