"""Softmax and its logarithm, with their gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._base import modes
from .._base.calls import any_requires_grad, call
from .._base.op import Op
from .._base.transforms import refuse_hidden_derivatives
from ._shared import dtype_in, mode_of, require_dim, run

_LOGARITHM = modes.switch(0)

_SOFTMAX = Op("softmax", lambda x, mode, _: torch.empty_like(x, dtype=dtype_in(mode)))
_BACKWARD = Op("softmax_backward", lambda y, _, mode, __: torch.empty_like(y, dtype=dtype_in(mode)))


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, mode: int, dim: int) -> Tensor:
        result: Tensor = call(_SOFTMAX, (input, mode, dim), unseen=True)
        ctx.save_for_backward(result)
        ctx.settings = mode & ~modes.TYPE_MASK | mode_of(0, input.dtype), dim
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return call(_BACKWARD, (ctx.saved_tensors[0], gradient, *ctx.settings)), None, None


def _softmax(input: Tensor, dim: int, mode: int, out: Tensor | None) -> Tensor:
    require_dim(dim)
    if out is not None or not (is_grad_enabled() and any_requires_grad((input,))):
        return run(_SOFTMAX, (input, mode, dim), out, dtype_in(mode))
    refuse_hidden_derivatives((input,))
    result: Tensor = _Softmax.apply(input, mode, dim)  # type: ignore[no-untyped-call]
    return result


def softmax(
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`exp(input)` over its sum along `dim`. It has a gradient unless `out` is given."""
    return _softmax(input, dim, mode_of(0, dtype, batch_invariant), out)


def log_softmax(
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The logarithm of `softmax`."""
    return _softmax(input, dim, mode_of(0, dtype, batch_invariant) | _LOGARITHM, out)
