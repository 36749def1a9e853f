"""Linear layers, with the steps before and after their product."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._base.calls import any_requires_grad, call, differentiable
from .._base.modes import (
    BATCH_INVARIANT,
    DTYPES,
    PLAN_ONLY,
    TYPE_MASK,
    as_float,
    product_mode,
)
from .._base.op import Op
from .._quantize.activations import activate, activation_gradient
from .._quantize.norms import rms_norm
from .._quantize.operand import Operand, Parts, packed_parts, split
from .._quantize.packed import Packed, shape_in_elements
from .._quantize.quantized import in_compute_type
from .._quantize.sparse import Sparse24
from .gradients import as_rows, product_gradients
from .products import GATED, product_shape
from .sparse import SPARSE_LINEAR


def _linear_result(x: Tensor, weight: Tensor, scale: Any, mode: int, bias: Any) -> Tensor:
    return x.new_empty(size=product_shape(x.shape, weight.shape))


def _general_result(x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    _, _, _, _, packing, mode, _, _ = arguments
    shape = product_shape(x.shape, shape_in_elements(weight, packing))
    return x.new_empty(size=shape, dtype=DTYPES[mode & TYPE_MASK])


def _fused_result(x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    packing, mode = arguments[4:6]
    shape = [*product_shape(x.shape, shape_in_elements(weight, packing))]
    if shape and mode & GATED:
        shape[-1] //= 2
    return x.new_empty(size=shape)


_FUSED_LINEAR = Op("fused_linear", _fused_result)
_LINEAR = Op("linear", _linear_result)  # with few arguments, like `GEMM`
_GENERAL_LINEAR = Op("general_linear", _general_result)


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


def _with_steps(
    x: Tensor, weight: Parts, rest: tuple[Any, ...], activation: str | None, compute_dtype: Any
) -> Tensor:
    """`rest` holds the op's last arguments. For a gradient, each step is a call of its own."""
    if not (is_grad_enabled() and any_requires_grad((x, *weight, *rest))):
        used = in_compute_type("weight", weight, compute_dtype)
        result: Tensor = call(_FUSED_LINEAR, (x, *used, *rest), unseen=True)
        return result
    mode, bias, input_scale, norm_weight, eps, offset, residual = rest
    if not torch.compiler.is_compiling():  # so that the core still checks the arguments together
        used = in_compute_type("weight", weight, compute_dtype)
        call(_FUSED_LINEAR, (x, *used, mode + PLAN_ONLY, *rest[1:]), unseen=True)
    if norm_weight is not None:
        x = rms_norm(x, norm_weight, eps=eps, weight_offset=offset)
    result = linear(
        x,
        weight.pair(),
        bias,
        activation=None if mode & GATED else activation,
        input_scale=input_scale,
        compute_dtype=compute_dtype,
        batch_invariant=bool(mode & BATCH_INVARIANT),
    )
    if mode & GATED:
        return gate_halves(activation or "silu", result)
    return result if residual is None else (result + residual).to(result.dtype)


def gate_halves(activation: str, sums: Tensor) -> Tensor:
    gate, up = sums.float().chunk(2, -1)
    return (activate(activation, gate) * up).to(sums.dtype)


def linear(
    x: Tensor,
    weight: Operand | Sparse24,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    input_scale: Tensor | None = None,
    compute_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    norm_offset: float = 0.0,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias)` in `x`'s type.

    For an FP8 or int8 weight, each row of `x` is first quantised to that type in the weight's
    blocks along K, or with the one-element `input_scale`. A `Packed` weight meets `x` as it is.
    `compute_dtype=torch.float8_e4m3fn` quantises a plain weight first, on every call, and
    multiplies a 4-bit one in FP8. `x`, `bias` and a plain weight can have gradients, unless the
    weight is a `Sparse24`.

    With `norm_weight`, `x` first goes through `rms_norm`. If `gated`, the result is the activation,
    by default SiLU, of the first half of the sums times the other. A `residual` is added last.
    """
    mode = 0
    if activation is not None or batch_invariant:
        mode = product_mode(activation, None, batch_invariant)
    result: Tensor
    if isinstance(weight, Sparse24):
        if compute_dtype is not None:
            raise TypeError(f"compute_dtype is {compute_dtype}, but weight is sparse; pass None")
        numbers = as_float("norm_eps", norm_eps), as_float("norm_offset", norm_offset)
        rest = (mode + (GATED if gated else 0), bias, input_scale, norm_weight, *numbers, residual)
        result = call(SPARSE_LINEAR, (x, weight.data, weight.scale, weight.indices, *rest))
        return result
    data, scale = split("weight", weight)
    zero_point, order, global_scale, packing = None, None, None, 0
    if isinstance(data, Packed):
        data, scale, zero_point, order, global_scale, packing = packed_parts("weight", data, scale)
    if norm_weight is not None or gated or residual is not None or norm_offset:
        given = Parts(data, scale, zero_point, order, global_scale, packing)
        numbers = as_float("norm_eps", norm_eps), as_float("norm_offset", norm_offset)
        rest = (mode + (GATED if gated else 0), bias, input_scale, norm_weight, *numbers, residual)
        return _with_steps(x, given, rest, activation, compute_dtype)
    if is_grad_enabled() and any_requires_grad((x, data, bias, scale, input_scale, global_scale)):
        options = (mode, activation, compute_dtype, packing)
        tensors = (x, data, bias, scale, input_scale, zero_point, order, global_scale)
        return differentiable(_Linear, options, tensors, frozen=(scale, input_scale, global_scale))
    if compute_dtype is not None:
        given = Parts(data, scale, zero_point, order, global_scale, packing)
        data, scale, _, _, _, packing = in_compute_type("weight", given, compute_dtype)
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
