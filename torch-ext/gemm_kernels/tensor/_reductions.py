"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base import modes
from .._base.op import Op
from ._shared import (
    Dims,
    axes_of,
    dtype_in,
    function_in,
    line_shape,
    mode_of,
    require_dim,
    run,
    run_several,
)

# The codes of gk_reduction.
SUM, PROD, AMAX, AMIN, ARGMAX, ARGMIN, ANY, ALL, MEAN, VAR, STD, NORM, LOGSUMEXP = range(1, 14)
_KEEP_AXES = modes.switch(0)
_Function = TypeVar("_Function")


def _result_type(input: Tensor, mode: int) -> torch.dtype:
    code = function_in(mode)
    if code in (ANY, ALL):
        return torch.bool
    is_int64 = code in (ARGMAX, ARGMIN) or (code in (SUM, PROD) and not input.is_floating_point())
    return dtype_in(mode) or (torch.int64 if is_int64 else input.dtype)


def _reduced(input: Tensor, mode: int, axes: int, _: float) -> Tensor:
    shape = line_shape(input, axes, mode & _KEEP_AXES != 0)
    return input.new_empty(size=shape, dtype=_result_type(input, mode))


def _scanned(input: Tensor, mode: int, _: int) -> Tensor:
    return torch.empty_like(input, dtype=_result_type(input, mode))


_REDUCE = Op("reduce", _reduced)
_SCAN = Op("scan", _scanned)
_SCAN_WITH_INDICES = Op(
    "scan_with_indices",
    lambda input, *_: (torch.empty_like(input), torch.empty_like(input, dtype=torch.int64)),
)


def _reduce(
    mode: int, input: Tensor, dim: Dims, keepdim: bool, out: Tensor | None, parameter: float = 0.0
) -> Tensor:
    arguments = input, mode | (_KEEP_AXES if keepdim else 0), axes_of(input, dim), parameter
    return run(_REDUCE, arguments, out, dtype_in(mode))


def _named(name: str, function: _Function) -> _Function:
    function.__name__ = function.__qualname__ = name  # type: ignore[attr-defined]
    function.__doc__ = f"torch's `{name}`, with the same bits on every call."
    return function


def _picking(name: str, code: int) -> Callable[..., Tensor]:
    def function(
        input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
    ) -> Tensor:
        return _reduce(mode_of(code), input, dim, keepdim, out)

    return _named(name, function)


def _summing(name: str, code: int) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        return _reduce(mode_of(code, dtype, batch_invariant), input, dim, keepdim, out)

    return _named(name, function)


def _spread(name: str, code: int) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        dim: Dims = None,
        *,
        correction: float = 1,
        keepdim: bool = False,
        batch_invariant: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        mode = mode_of(code, None, batch_invariant)
        return _reduce(mode, input, dim, keepdim, out, modes.as_float("correction", correction))

    return _named(name, function)


def norm(
    input: Tensor,
    p: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The vector norm of order `p`, as `torch.linalg.vector_norm`."""
    mode = mode_of(NORM, dtype, batch_invariant)
    return _reduce(mode, input, dim, keepdim, out, modes.as_float("p", p))


def _running(name: str, code: int) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        dim: int,
        *,
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        require_dim(dim)
        return run(_SCAN, (input, mode_of(code, dtype, batch_invariant), dim), out, dtype)

    return _named(name, function)


def _running_extreme(name: str, code: int) -> Callable[..., tuple[Tensor, Tensor]]:
    def function(
        input: Tensor, dim: int, *, out: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        require_dim(dim)
        values, indices = run_several(
            _SCAN_WITH_INDICES, (input, mode_of(code), dim), out, "(values, indices)"
        )
        return values, indices

    return _named(name, function)


_MAKERS: dict[Callable[[str, int], Callable[..., Any]], dict[str, int]] = {
    _summing: {"sum": SUM, "mean": MEAN, "prod": PROD, "logsumexp": LOGSUMEXP},
    _picking: {
        "amax": AMAX,
        "amin": AMIN,
        "argmax": ARGMAX,
        "argmin": ARGMIN,
        "any": ANY,
        "all": ALL,
    },
    _spread: {"var": VAR, "std": STD},
    _running: {"cumsum": SUM, "cumprod": PROD, "logcumsumexp": LOGSUMEXP},
    _running_extreme: {"cummax": AMAX, "cummin": AMIN},
}
FUNCTIONS = {
    name: make(name, code) for make, codes in _MAKERS.items() for name, code in codes.items()
}
