"""Rotary position embeddings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._base.calls import any_requires_grad, call, differentiable
from .._base.op import Op

_ROPE = Op("rope", lambda x, *_: x.new_empty(size=x.shape))


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[bool], x: Tensor, *angles: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*angles)
        result: Tensor = call(_ROPE, (x, *angles, *options), unseen=True)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, positions = ctx.saved_tensors
        of_x = call(_ROPE, (gradient, cos, -sin, positions, *ctx.options))
        return None, of_x, None, None, None


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    positions: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Turns pairs of each head's first columns. `x` is `[..., tokens, heads, size]`.

    The tables are `[positions, rotated size / 2]`. `positions` is `[tokens]` or `[..., tokens]`,
    and by default counts from 0. A pair is neighbours if `interleaved`, or else one of each half.
    """
    if isinstance(x, Tensor) and isinstance(positions, Tensor) and positions.dim() > 1:
        sizes = zip(positions.shape[:-1], x.shape)
        if positions.dim() == x.dim() - 2 and all([own in (1, full) for own, full in sizes]):
            positions = positions.expand(*x.shape[:-3], -1).flatten(0, -2)
    if isinstance(x, Tensor) and x.dim() > 4:
        flat = rope(x.flatten(0, -4), cos, sin, positions=positions, interleaved=interleaved)
        return flat.view(x.shape)
    tensors, options = (x, cos, sin, positions), (bool(interleaved),)
    if is_grad_enabled() and any_requires_grad(tensors):
        return differentiable(_Rope, options, tensors, frozen=(cos, sin))
    result: Tensor = call(_ROPE, tensors + options, unseen=True)
    return result
