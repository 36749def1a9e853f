"""Dense products."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._base.calls import any_requires_grad, call, call_into, differentiable
from .._base.modes import DTYPES, TYPE_MASK, as_float, product_mode
from .._base.op import Op
from .._quantize.activations import activation_gradient
from .._quantize.operand import Operand, Parts, packed_parts, split
from .._quantize.packed import Packed, shape_in_elements
from .._quantize.quantized import in_compute_type
from .gradients import as_rows, product_gradients
from .products import FRESH, GEMM, GEMM_FUSED, operands_of, product_shape


def _linear_result(x: Tensor, weight: Tensor, scale: Any, mode: int, bias: Any) -> Tensor:
    return x.new_empty(size=product_shape(x.shape, weight.shape))


def _general_result(x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    _, _, _, _, packing, mode, _, _ = arguments
    shape = product_shape(x.shape, shape_in_elements(weight, packing))
    return x.new_empty(size=shape, dtype=DTYPES[mode & TYPE_MASK])


_LINEAR = Op("linear", _linear_result)  # with few arguments, like `GEMM`
_GENERAL_LINEAR = Op("general_linear", _general_result)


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

    The operands are both FP8, both integers, both binary or of one plain float type; or `a` is
    plain floats and `b` packed. Unless `out` or `out_dtype` says otherwise, the result has the type
    of a plain `a`, or is int32 for integers without scales, or else bf16. `c` may be `out`. With
    `batch_invariant`, a row's bits do not depend on the other rows or their number.
    """
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = _factor("alpha", alpha, a), _factor("beta", beta, a)
    mode = FRESH if out is None else 0
    if activation is not None or out_dtype is not None or batch_invariant:
        mode += product_mode(activation, out_dtype, batch_invariant)
    left, a_scale = split("a", a)
    right, b_scale = split("b", b)
    arguments: tuple[Any, ...]
    if c is not None or alpha != 1.0 or isinstance(left, Packed) or isinstance(right, Packed):
        op, arguments = GEMM_FUSED, (*operands_of(a, b), mode, bias, c, alpha, beta)
    else:
        op, arguments = GEMM, (left, a_scale, right, b_scale, mode, bias)
    if out is not None:
        return call_into(op, out, out_dtype, arguments)
    result: Tensor = call(op, arguments)
    return result


class _Linear(torch.autograd.Function):
    """Keeps only arguments, and `x` only if it is needed, so it holds no memory of its own."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Any) -> Tensor:
        mode, activation, compute_dtype, ctx.packing = options
        x, weight, bias, scale, input_scale, zero_point, order, global_scale = tensors
        given = Parts(weight, scale, zero_point, order, global_scale, ctx.packing)
        used = in_compute_type("weight", given, compute_dtype)
        result: Tensor = call(_GENERAL_LINEAR, (x, *used, mode, bias, input_scale), unseen=True)
        needs_x = weight.requires_grad or activation is not None or input_scale is not None
        ctx.save_for_backward(x if needs_x else None, *tensors[1:])
        ctx.activation, ctx.compute_dtype = activation, compute_dtype
        data = used.data
        ctx.largest = (torch.finfo if data.is_floating_point() else torch.iinfo)(data.dtype).max
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, scale, input_scale, zero_point, order, global_scale = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[1:4]
        given = Parts(weight, scale, zero_point, order, global_scale, ctx.packing)
        if ctx.activation is not None:
            used = in_compute_type("weight", given, ctx.compute_dtype)
            # The activation may have brought back a sum that overflows fp16.
            dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
            sums = call(
                _GENERAL_LINEAR, (x, *used, product_mode(None, dtype, False), bias, input_scale)
            )
            gradient = activation_gradient(ctx.activation, gradient.to(dtype), sums).to(x.dtype)
        if input_scale is not None:
            limit = (ctx.largest * input_scale.float().abs()).reshape(())
            is_saturated = x.float().abs() > limit
            x = torch.where(is_saturated, x.sign() * limit, x)

        rows = as_rows(gradient)
        of_x, of_weight = product_gradients(
            rows,
            as_rows(x) if wants_weight else None,
            given.pair(),
            in_fp8=ctx.compute_dtype is not None,
            wants_input=wants_x,
        )
        if of_x is not None:
            of_x = of_x.view(*gradient.shape[:-1], of_x.shape[1])
            if input_scale is not None:
                of_x = of_x.masked_fill(is_saturated, 0)
        of_bias = rows.sum(0, dtype=torch.float32).to(bias.dtype) if wants_bias else None
        return None, of_x, of_weight, of_bias, None, None, None, None, None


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

    For an FP8 or int8 weight, each row of `x` is first quantised to that type in the weight's
    blocks along K, or with the one-element `input_scale`. A `Packed` weight meets `x` as it is.
    `compute_dtype=torch.float8_e4m3fn` quantises a plain weight first, on every call. `x`, `bias`
    and a plain weight can have gradients.
    """
    mode = 0
    if activation is not None or batch_invariant:
        mode = product_mode(activation, None, batch_invariant)
    data, scale = split("weight", weight)
    zero_point, order, global_scale, packing = None, None, None, 0
    if isinstance(data, Packed):
        data, scale, zero_point, order, global_scale, packing = packed_parts("weight", data, scale)
    if is_grad_enabled() and any_requires_grad((x, data, bias, scale, input_scale, global_scale)):
        options = (mode, activation, compute_dtype, packing)
        tensors = (x, data, bias, scale, input_scale, zero_point, order, global_scale)
        return differentiable(_Linear, options, tensors, frozen=(scale, input_scale, global_scale))
    if compute_dtype is not None:
        given = Parts(data, scale, zero_point, order, global_scale, packing)
        data, scale, *_ = in_compute_type("weight", given, compute_dtype)
    result: Tensor
    if packing or input_scale is not None:
        arguments = (
            x,
            data,
            scale,
            zero_point,
            order,
            global_scale,
            packing,
            mode,
            bias,
            input_scale,
        )
        result = call(_GENERAL_LINEAR, arguments, unseen=True)
    else:
        result = call(_LINEAR, (x, data, scale, mode, bias), unseen=True)
    return result
