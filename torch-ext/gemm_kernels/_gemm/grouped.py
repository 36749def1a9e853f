"""Products in which each group of rows meets its own matrix."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.calls import call, call_into
from .._base.modes import product_mode, require_count
from .._quantize.operand import Operand
from .products import FRESH, GROUPED_GEMM, operands_of


def rows_hint(expected_rows: int | None) -> int:
    if expected_rows is None:
        return 0
    require_count("expected_rows", expected_rows, least=0)
    return expected_rows


def grouped_gemm(
    a: Operand,
    b: Operand,
    offsets: Tensor | None = None,
    *,
    counts: Tensor | None = None,
    expected_rows: int | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Multiplies each group's rows of `a` by `b[g].T`, for `b` `[G, N, K]`.

    Give either `offsets`, the row at which each group of `a` `[T, K]` ends, or `counts`, the rows
    in use in each matrix of `a` `[G, M, K]`. Unused rows are zero in a new result and untouched in
    `out`. `expected_rows`, the usual size of a group, only helps the planner.
    """
    mode = product_mode(None, out_dtype, batch_invariant) + (FRESH if out is None else 0)
    arguments = (*operands_of(a, b), mode, offsets, counts, rows_hint(expected_rows))
    if out is not None:
        return call_into(GROUPED_GEMM, out, out_dtype, arguments)
    result: Tensor = call(GROUPED_GEMM, arguments)
    return result
