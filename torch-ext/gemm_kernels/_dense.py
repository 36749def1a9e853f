"""Dense products."""

from __future__ import annotations

import torch
from torch import Tensor

from ._calls import call, call_into
from ._modes import as_float, product_mode
from ._ops import ops
from ._quantized import Operand, split, split_weight

_gemm = ops.gemm.default
_gemm_fused = ops.gemm_fused.default
_gemm_out = ops.gemm_out.default
_linear = ops.linear.default


def gemm(
    a: Operand,
    b: Operand,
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

    The operands are both FP8, each with or without scales, or have the same plain float type. The
    result is bf16 for FP8 and that type otherwise, unless `out` or `out_dtype` says so. `c` may be
    `out`. With `batch_invariant`, a row's bits do not depend on the other rows or their number.
    """
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = as_float("alpha", alpha), as_float("beta", beta)
    operands = (
        *split("a", a),
        *split("b", b),
        product_mode(activation, out_dtype, batch_invariant),
    )
    result: Tensor
    if out is not None:
        result = call_into(_gemm_out, out, out_dtype, *operands, bias, c, alpha, beta)
    elif bias is None and c is None and alpha == 1.0:
        result = call(_gemm, *operands)
    else:
        result = call(_gemm_fused, *operands, bias, c, alpha, beta)
    return result


def linear(
    x: Tensor,
    weight: Operand,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    input_scale: Tensor | None = None,
    compute_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`activation(x @ weight.T + bias)` in `x`'s type.

    For an FP8 weight, each row of `x` is first quantised to that type in the weight's blocks along
    K, or with the one-element `input_scale`. `compute_dtype=torch.float8_e4m3fn` quantises a plain
    weight first, on every call.
    """
    mode = product_mode(activation, None, batch_invariant)
    data, scale = split_weight("weight", weight, compute_dtype)
    result: Tensor = call(_linear, x, data, scale, mode, bias, input_scale)
    return result
