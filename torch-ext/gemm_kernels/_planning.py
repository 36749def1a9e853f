"""Process-wide settings of the planner, and a look at what it decides."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from . import _modes
from ._calls import call
from ._grouped import rows_hint
from ._ops import ops
from ._quantized import Operand, product_arguments


class _Unchanged:
    def __repr__(self) -> str:
        return "<unchanged>"


_UNCHANGED: Any = _Unchanged()


def changed(*changes: tuple[Callable[[Any], Any], object]) -> AbstractContextManager[Any]:
    """Makes each exchange now. Leaving the returned context puts the earlier values back."""
    undo = ExitStack()
    for exchange, value in changes:
        undo.callback(exchange, exchange(value))
    return undo


def configure(
    *, max_sms: int | None = _UNCHANGED, dependent_launch: bool = _UNCHANGED
) -> AbstractContextManager[Any]:
    """Changes settings for the whole process, at once. In a `with`, they are restored at its end.

    `max_sms` is the most SMs that a product occupies, or None for all. `dependent_launch` lets a
    kernel start while the one before it ends.
    """
    changes: list[tuple[Callable[[Any], Any], object]] = []
    if max_sms is not _UNCHANGED:
        if max_sms is not None:
            _modes.require_count("max_sms", max_sms)
        changes.append((ops.exchange_max_sms, max_sms or 0))
    if dependent_launch is not _UNCHANGED:
        if not isinstance(dependent_launch, bool):
            raise TypeError(f"dependent_launch is {dependent_launch!r}, but must be True or False")
        changes.append((ops.exchange_dependent_launch, dependent_launch))
    return changed(*changes)


def last_plans() -> tuple[list[str], list[str]]:
    """The chosen plans and all candidates of this thread's latest PLAN_ONLY call."""
    chosen, candidates = ops.plans()
    return chosen.splitlines(), candidates.splitlines()


def plan(
    a: Operand,
    b: Operand,
    *,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    expected_rows: int | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> str:
    """Describes how `gemm` would run, or `grouped_gemm` if given `offsets` or `counts`.

    Nothing is multiplied. The wording is for people, and may change.
    """
    mode = _modes.product_mode(activation, out_dtype, batch_invariant) + _modes.PLAN_ONLY
    rest: tuple[object, ...]
    if offsets is None and counts is None:
        fresh, into = ops.gemm_fused, ops.gemm_out
        rest = (bias, c, _modes.as_float("alpha", alpha), _modes.as_float("beta", beta))
    elif bias is None and activation is None and c is None and alpha == 1.0:
        fresh, into = ops.grouped_gemm, ops.grouped_gemm_out
        rest = (offsets, counts, rows_hint(expected_rows))
        mode += _modes.VARIANT if out is None else 0
    else:
        raise ValueError("bias, activation, c and alpha cannot go with offsets or counts")
    operands, packing = product_arguments(a, b, mode)
    arguments = (*operands, *rest, *packing)
    if any(isinstance(value, Tensor) and value.is_meta for value in (out, *arguments)):
        raise ValueError("a, b or another tensor is on the meta device; plans need a real device")
    with torch.no_grad():
        if out is None:
            call(fresh, *arguments)
        else:
            call(into, out, *arguments)
    return "\n".join(last_plans()[0])
