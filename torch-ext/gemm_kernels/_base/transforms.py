"""Refuses the derivatives that `requires_grad` does not show, which an op would silently drop.

Those are tangents, and the gradients that an outer level of `torch.func` or of autograd wants of a
tensor that an inner level has wrapped. The check is an op, so that torch hands it each level's own
tensors in turn, in compiled code too.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from .._ops import add_op_namespace_prefix, ops


def _at_one_level(tensor: Tensor, in_reverse: bool) -> None:
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(
            "gemm-kernels has no forward-mode derivatives, and an input has a tangent; use "
            "backward() or torch.autograd.grad, or detach that input"
        )
    if in_reverse and tensor.requires_grad:
        raise NotImplementedError(
            "gemm-kernels has no gradients inside torch.func's transforms, and an input requires "
            "one; use backward() or torch.autograd.grad outside them, or detach that input"
        )
    with torch._C._AutoDispatchBelowAutograd():
        _refuse(tensor, in_reverse)


def _nothing(tensor: Tensor, in_reverse: bool) -> None:
    return None


def _unbatched(info: Any, axes: Any, tensor: Tensor, in_reverse: bool) -> tuple[None, None]:
    _refuse(tensor, in_reverse)
    return None, None


if not hasattr(ops, "refuse_derivatives"):  # one binary may be imported under two module names
    _name = add_op_namespace_prefix("refuse_derivatives")
    torch.library.define(_name, "(Tensor tensor, bool in_reverse) -> ()")
    torch.library.impl(_name, "CompositeExplicitAutograd", _nothing)
    torch.library.impl(_name, "Autograd", _at_one_level)
    torch.library.register_fake(_name, _nothing)
    torch.library.register_vmap(_name, _unbatched)
_refuse = ops.refuse_derivatives.default
torch.fx.node.has_side_effect(_refuse)


def refuse_hidden_derivatives(values: Iterable[object]) -> None:
    if forward_ad._current_level < 0 and not _are_functorch_transforms_active():
        return
    in_reverse = torch.is_grad_enabled() and _are_functorch_transforms_active()
    for value in values:
        if isinstance(value, Tensor) and value.is_floating_point():
            _refuse(value, in_reverse)
