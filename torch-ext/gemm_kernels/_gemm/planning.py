"""A look at what the planner decides."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call, run_raw
from .._ops import ops
from .._quantize.operand import Operand
from .grouped import rows_hint
from .products import FRESH, GEMM_FUSED, GROUPED_GEMM, operands_of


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
    mode = modes.product_mode(activation, out_dtype, batch_invariant) + modes.PLAN_ONLY
    rest: tuple[object, ...]
    if offsets is None and counts is None:
        op = GEMM_FUSED
        rest = (bias, c, modes.as_float("alpha", alpha), modes.as_float("beta", beta))
    elif bias is None and activation is None and c is None and alpha == 1.0:
        op = GROUPED_GEMM
        rest = (offsets, counts, rows_hint(expected_rows))
    else:
        raise ValueError("bias, activation, c and alpha cannot go with offsets or counts")
    arguments = (*operands_of(a, b), mode + FRESH if out is None else mode, *rest)
    if any(isinstance(value, Tensor) and value.is_meta for value in (out, *arguments)):
        raise ValueError("a, b or another tensor is on the meta device; plans need a real device")
    with torch.no_grad():
        if out is None:
            call(op, arguments, unseen=True)
        else:
            run_raw(op.write, out, *arguments)
    return "\n".join(last_plans()[0])
