"""Dense products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ._activations import activation_gradient
from ._calls import any_requires_grad, call, call_into, differentiable, run
from ._gradients import as_rows, product_gradients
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


class _Linear(torch.autograd.Function):
    """Keeps only arguments, and `x` only if it is needed, so it holds no memory of its own."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Any) -> Tensor:
        mode, activation, compute_dtype = options
        x, weight, bias, scale, input_scale = tensors
        data, used_scale = split_weight("weight", (weight, scale), compute_dtype)
        result: Tensor = run(_linear, x, data, used_scale, mode, bias, input_scale)
        needs_x = weight.requires_grad or activation is not None or input_scale is not None
        ctx.save_for_backward(x if needs_x else None, weight, bias, scale, input_scale)
        ctx.activation, ctx.compute_dtype = activation, compute_dtype
        ctx.largest = torch.finfo(data.dtype).max
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, scale, input_scale = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[1:4]
        if ctx.activation is not None:
            data, used_scale = split_weight("weight", (weight, scale), ctx.compute_dtype)
            sums = call(_linear, x, data, used_scale, 0, bias, input_scale)
            gradient = activation_gradient(ctx.activation, gradient, sums)
        if input_scale is not None:
            limit = (ctx.largest * input_scale.float().abs()).reshape(())
            is_saturated = x.float().abs() > limit
            x = torch.where(is_saturated, x.sign() * limit, x)

        rows = as_rows(gradient)
        of_x, of_weight = product_gradients(
            rows,
            as_rows(x) if wants_weight else None,
            (weight, scale),
            in_fp8=ctx.compute_dtype is not None,
            wants_input=wants_x,
        )
        if of_x is not None:
            of_x = of_x.view(*gradient.shape[:-1], weight.shape[1])
            if input_scale is not None:
                of_x = of_x.masked_fill(is_saturated, 0)
        of_bias = rows.sum(0, dtype=torch.float32).to(bias.dtype) if wants_bias else None
        return None, of_x, of_weight, of_bias, None, None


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
    weight first, on every call. `x`, `bias` and a plain weight can have gradients.
    """
    mode = product_mode(activation, None, batch_invariant)
    data, scale = split("weight", weight)
    if is_grad_enabled() and any_requires_grad(x, data, bias, scale, input_scale):
        options, tensors = (mode, activation, compute_dtype), (x, data, bias, scale, input_scale)
        return differentiable(_Linear, options, tensors, frozen=(scale, input_scale))
    if compute_dtype is not None:
        data, scale = split_weight("weight", weight, compute_dtype)
    result: Tensor = run(_linear, x, data, scale, mode, bias, input_scale)
    return result
