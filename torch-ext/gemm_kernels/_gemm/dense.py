"""Dense products."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._base.calls import call, call_into
from .._base.modes import as_float, product_mode
from .._quantize.operand import Operand, split
from .._quantize.packed import Packed
from .._quantize.sparse import Sparse24
from .products import FRESH, GEMM, GEMM_FUSED, operands_of
from .sparse import SPARSE_GEMM


def _factor(name: str, value: Any, a: Operand) -> float:
    rounded = as_float(name, value)
    if isinstance(value, Integral) and rounded != int(value):
        data = split("a", a)[0]
        if not isinstance(data, Tensor) or not data.is_floating_point():
            raise ValueError(
                f"{name} is {value}, which float64 cannot hold, so a product of integers would not "
                f"be exact; pass float({name}) to round it"
            )
    return rounded


def gemm(
    a: Operand,
    b: Operand | Sparse24,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`activation(alpha * a @ b.T + beta * c + bias)`, for `a` `[..., K]` and `b` `[N, K]`.

    The operands are both FP8, both integers, both binary or of one plain float type; or `a` is
    plain floats and `b` packed. Unless `out` or `out_dtype` says otherwise, the result has the type
    of a plain `a`, or is int32 for integers without scales, or else bf16. `c` may be `out`. With
    `batch_invariant`, a row's bits do not depend on the other rows or their number. `b` may also
    be a `Sparse24`.
    """
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = _factor("alpha", alpha, a), _factor("beta", beta, a)
    mode = FRESH if out is None else 0
    if activation is not None or out_dtype is not None or batch_invariant:
        mode += product_mode(activation, out_dtype, batch_invariant)
    left, a_scale = split("a", a)
    arguments: tuple[Any, ...]
    if isinstance(b, Sparse24):
        op = SPARSE_GEMM
        arguments = (left, a_scale, b.data, b.scale, b.indices, mode, bias, c, alpha, beta)
    else:
        right, b_scale = split("b", b)
        if c is not None or alpha != 1.0 or isinstance(left, Packed) or isinstance(right, Packed):
            op, arguments = GEMM_FUSED, (*operands_of(a, b), mode, bias, c, alpha, beta)
        else:
            op, arguments = GEMM, (left, a_scale, right, b_scale, mode, bias)
    if out is not None:
        return call_into(op, out, out_dtype, arguments)
    result: Tensor = call(op, arguments)
    return result
