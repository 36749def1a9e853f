"""The gradients of `x @ weight.T`, for one weight or for one to each group of rows."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._quantize.operand import Operand, split
from .._quantize.packed import Packed, with_unit_axes
from .._quantize.quantized import dequantize, quantize
from .._quantize.transposed import quantize_transposed
from .fp16 import balanced_rows, scaled_globally, scaled_int8, scaled_rows
from .grouped import grouped_gemm
from .k_grouped import k_grouped_gemm, padded_transposes
from .products import FRESH, GEMM, GEMM_FUSED, operands_of


def as_rows(x: Tensor) -> Tensor:
    return x[None].flatten(0, -2)


def _multiply(a: Operand, b: Operand, dtype: torch.dtype, offsets: Tensor | None = None) -> Tensor:
    if offsets is not None:
        return grouped_gemm(a, b, offsets, out_dtype=dtype)
    mode = modes.product_mode(None, dtype, False)
    result: Tensor
    if isinstance(b, Packed):
        result = call(GEMM_FUSED, (*operands_of(a, b), mode + FRESH, None, None, 1.0, 1.0))
    else:
        result = call(GEMM, (*split("a", a), *split("b", b), mode + FRESH, None))
    return result


def _through_packed(
    gradient: Tensor, weight: Packed, dtype: torch.dtype, offsets: Tensor | None
) -> Tensor:
    """`gradient @ weight`, from the codes as they lie."""
    stored = replace(weight, order=None, compute_dtype=None)
    rows, factors = weight.shape[-2], weight.global_scale
    if factors is not None and factors.shape[-2:].numel() > 1:
        # One for each row changes along the sum, so it joins the scales.
        if weight.scale is None or weight.scale.shape[-2:-1] != (rows,):
            return _multiply(gradient, dequantize(weight, gradient.dtype).mT, dtype, offsets)
        stored = replace(stored, scale=weight.scale.float() * factors, global_scale=None)
    result = _multiply(gradient, stored.t(), dtype, offsets)
    if weight.order is None or weight.order.numel() == 0:
        return result
    order = weight.order.long().clamp(0, weight.shape[-1] - 1)
    if offsets is None:
        return result.index_select(-1, order)
    places = torch.arange(len(gradient), dtype=offsets.dtype, device=offsets.device)
    return result.gather(-1, order[torch.searchsorted(offsets[:-1], places, right=True)])


def _frozen_operands(
    gradient: Tensor, data: Tensor, scale: Tensor | None
) -> tuple[Operand, Operand]:
    scale = with_unit_axes(scale, data.shape)
    if scale is None or scale.numel() == 1:
        return quantize(gradient), (data.mT, scale)
    if scale.shape[-2] != data.shape[-2]:
        return quantize(gradient), (data.mT, scale.mT)
    # Transposed, a scale for each row changes at every step of the sum, which FP8 products cannot.
    return gradient.bfloat16(), dequantize((data, scale)).mT


def _has_global_scale(data: object) -> bool:
    return isinstance(data, Packed) and data.global_scale is not None


def _input_gradient_in_fp16(gradient: Tensor, weight: Operand, offsets: Tensor | None) -> Tensor:
    rows, factor = scaled_rows(gradient)
    data, scale = split("weight", weight)
    if scale is not None:
        weight, weight_factor = scaled_int8(data, scale)
        factor = factor * weight_factor
    elif _has_global_scale(data):
        data, weight_factor = scaled_globally(data)
        factor = factor * weight_factor
    if isinstance(data, Packed):
        return _through_packed(rows, data, torch.float32, offsets) * factor
    if data.dtype == torch.int8:
        data = dequantize(weight, torch.float16)
    return _multiply(rows, data.mT, torch.float32, offsets) * factor


def input_gradient(
    gradient: Tensor,
    weight: Operand,
    in_fp8: bool,
    offsets: Tensor | None = None,
    for_fp16: bool = False,
) -> Tensor:
    """`gradient @ weight`. `in_fp8` casts a plain weight, as `compute_dtype` does.

    With `for_fp16`, the gradient and the result are fp32, and 16-bit products run in fp16.
    """
    data, scale = split("weight", weight)
    if for_fp16 and not in_fp8 and (isinstance(data, Packed) or data.dtype not in modes.FP8_TYPES):
        return _input_gradient_in_fp16(gradient, weight, offsets)
    if gradient.dtype == torch.float16 and _has_global_scale(data):
        return _input_gradient_in_fp16(gradient.float(), weight, offsets).half()
    operands: tuple[Operand, Operand]
    if isinstance(data, Packed) or data.dtype == torch.int8:
        # Grouped products on CUDA take no fp32.
        narrow = offsets is not None and gradient.is_cuda and gradient.dtype == torch.float32
        dtype = torch.bfloat16 if narrow else gradient.dtype
        if isinstance(data, Packed):
            return _through_packed(gradient.to(dtype), data, gradient.dtype, offsets)
        operands = gradient.to(dtype), dequantize(weight, dtype).mT
    elif data.dtype in modes.FP8_TYPES:
        operands = _frozen_operands(gradient, data, scale)
    elif in_fp8:
        operands = quantize(gradient), _cast_transpose(data)
    else:
        operands = gradient, data.mT
    return _multiply(*operands, gradient.dtype, offsets)


def _cast_transpose(weight: Tensor) -> Operand:
    """The transpose of the forward pass's FP8 weight, to the bit."""
    data, scale = quantize_transposed(weight, block_rows=128).transposed
    return data[..., : weight.shape[-2]], scale


def plain_weight_gradient(
    gradient: Tensor,
    x: Tensor,
    dtype: torch.dtype,
    offsets: Tensor | None = None,
    for_fp16: bool = False,
) -> Tensor:
    """`gradient.T @ x`, of each group if there are offsets."""
    if for_fp16:
        gradient, x = balanced_rows(gradient, x)
    if offsets is None:
        return _multiply(gradient.t(), x.t(), dtype)
    return k_grouped_gemm(*padded_transposes(gradient, x, offsets), dtype)


def product_gradients(
    gradient: Tensor,
    x: Tensor | None,
    weight: Operand,
    in_fp8: bool,
    wants_input: bool,
    offsets: Tensor | None = None,
    for_fp16: bool = False,
) -> tuple[Tensor | None, Tensor | None]:
    """The input's gradient if it is wanted, and the weight's if the input `x` is given."""
    data = split("weight", weight)[0]
    if x is None or not in_fp8:
        return (
            input_gradient(gradient, weight, in_fp8, offsets, for_fp16) if wants_input else None,
            None
            if x is None
            else plain_weight_gradient(gradient, x, data.dtype, offsets, for_fp16),
        )
    casts = quantize_transposed(gradient, offsets, straight=wants_input)
    of_input = None
    if wants_input:
        of_input = _multiply(casts.straight, _cast_transpose(data), gradient.dtype, offsets)
    operands = casts.transposed, quantize_transposed(x, offsets).transposed
    if offsets is None:
        return of_input, _multiply(*operands, data.dtype)
    return of_input, k_grouped_gemm(*operands, casts.block_ends, data.dtype)
