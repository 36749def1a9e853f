"""RMS and layer norms, with the residual's add."""

from __future__ import annotations

from typing import Any, overload

import torch
from torch import Tensor, is_grad_enabled

from .._base import modes
from .._base.calls import any_requires_grad, call
from .._base.op import Op
from .._base.transforms import refuse_hidden_derivatives

SUBTRACT_MEAN = modes.switch(1)

_NORM = Op("norm", lambda x, *_: x.new_empty(size=x.shape))
_NORM_OF_SUM = Op(
    "norm_of_sum", lambda x, *_: (x.new_empty(size=x.shape), x.new_empty(size=x.shape))
)


def _run(x: Tensor, weight: Any, bias: Any, residual: Any, settings: tuple[Any, ...]) -> Any:
    mode, eps, offset = settings
    if residual is None:
        return call(_NORM, (x, mode, weight, bias, eps, offset), unseen=True)
    return call(_NORM_OF_SUM, (x, mode, weight, bias, eps, offset, residual), unseen=True)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, settings: Any) -> Any:
        results = _run(x, weight, bias, residual, settings)
        ctx.save_for_backward(x if residual is None else results[1], weight, bias)
        ctx.settings = settings
        return results

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *of_sum: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        mode, eps, offset = ctx.settings
        wants_x, wants_weight, wants_bias, wants_residual, _ = ctx.needs_input_grad

        def centered(rows: Tensor) -> Tensor:
            return rows - rows.mean(-1, keepdim=True) if mode else rows

        rows, gradient = centered(x.float()), gradient.float()
        factor = ((rows * rows).mean(-1, keepdim=True) + eps).rsqrt()
        unit = rows * factor
        of_unit = gradient if weight is None else gradient * (weight.float() + offset)
        of_x = factor * centered(of_unit - unit * (of_unit * unit).mean(-1, keepdim=True))
        of_x = (of_x + of_sum[0] if of_sum else of_x).to(x.dtype)
        return (
            of_x if wants_x else None,
            (gradient * unit).sum_to_size(weight.shape).to(weight.dtype) if wants_weight else None,
            gradient.sum_to_size(bias.shape).to(bias.dtype) if wants_bias else None,
            of_x if wants_residual else None,
            None,
        )


def _norm(tensors: tuple[Any, Any, Any, Any], mode: int, eps: float, offset: float) -> Any:
    settings = mode, modes.as_float("eps", eps), modes.as_float("weight_offset", offset)
    if is_grad_enabled() and any_requires_grad(tensors):
        refuse_hidden_derivatives(tensors)
        return _Norm.apply(*tensors, settings)  # type: ignore[no-untyped-call]
    return _run(*tensors, settings)


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: None = None,
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * (weight + weight_offset)` along the last axis, in fp32.

    With a `residual`, `x + residual` takes the place of `x`, and is returned too.
    """
    return _norm((x, weight, None, residual), 0, eps, weight_offset)


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: None = None,
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
) -> Any:
    """Like `rms_norm`, but subtracts each row's mean first and adds `bias` last."""
    return _norm((x, weight, bias, residual), SUBTRACT_MEAN, eps, 0.0)
