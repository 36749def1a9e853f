"""The gated RMS norm after Mamba-2's scan."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._base.op import Op
from .running import run, unwanted, where_given

NORM_BEFORE_GATE = modes.switch(0)


def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = arguments[:4]
    return tuple(unwanted(inputs[0]) if x is None else x.new_empty(size=x.shape) for x in inputs)


_NORM = Op("gated_norm", lambda x, *_: x.new_empty(size=x.shape))
_BACKWARD = Op("gated_norm_backward", _gradients)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Any) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.options = options
        return call(_NORM, tensors + options, unseen=True)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        return None, *where_given(call(_BACKWARD, (*tensors, *ctx.options, d_out)), tensors)


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`(norm(x) * weight + bias) * silu(z)`, or else `norm(x * silu(z)) * weight + bias`.

    Each `group_size` columns have their own norm.
    """
    if group_size is not None:
        modes.require_count("group_size", group_size)
    if isinstance(x, Tensor) and x.dim() > 3:
        if isinstance(z, Tensor):
            if z.shape != x.shape:
                raise ValueError(f"z has shape {list(z.shape)}, but must be x's, {list(x.shape)}")
            z = z.flatten(0, -3)
        flat = rmsnorm_fn(x.flatten(0, -3), weight, bias, z, eps, group_size, norm_before_gate)
        return flat.view(x.shape)
    mode = NORM_BEFORE_GATE if norm_before_gate else 0
    options = modes.as_float("eps", eps), group_size or 0, mode
    result: Tensor = run(_NORM, _Norm, (x, weight, bias, z), options)
    return result
