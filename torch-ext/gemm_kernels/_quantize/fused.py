"""Quantisers that compute their input on the way: norms and gated activations."""

from __future__ import annotations

from typing import Any, Optional, overload

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._base.op import Op
from .activations import Activation, gating_of
from .custom import formula_op, quantize_by_formula
from .norms import SUBTRACT_MEAN
from .quantized import POWER_OF_TWO, Quantized, new_quantized, require_pair

_ROW_BLOCKS = {32: 32, 64: 64, 128: 128, None: -1}

Block = tuple[Optional[int], Optional[int]]


def _quantized_rows(x: Tensor, mode: int, block_cols: int, *_: Any) -> tuple[Tensor, Tensor]:
    return new_quantized(x, mode, 1, block_cols)


def _rows_and_sum(x: Tensor, mode: int, block_cols: int, *_: Any) -> tuple[Tensor, ...]:
    return (*new_quantized(x, mode, 1, block_cols), x.new_empty(size=x.shape))


_GATED = Op("quantize_gated", _quantized_rows)
_CUSTOM = formula_op("quantize_custom", _GATED, quantize_by_formula)
_NORM = Op("quantize_norm", _quantized_rows)
_NORM_OF_SUM = Op("quantize_norm_of_sum", _rows_and_sum)


def _format(dtype: torch.dtype, block: Block, power_of_two: bool) -> tuple[int, int]:
    """The mode, and the block along a row."""
    require_pair(block)
    if block[0] != 1:
        raise ValueError(f"block[0] is {block[0]!r}, but must be 1: each row has its own scales")
    mode = modes.choose("dtype", dtype, modes.FP8_TYPES, TypeError)
    mode += POWER_OF_TWO if power_of_two else 0
    return mode, modes.choose("block[1]", block[1], _ROW_BLOCKS)


def quantize_gated(
    gate: Tensor,
    up: Tensor,
    *,
    activation: Activation = "silu",
    dtype: torch.dtype = torch.float8_e4m3fn,
    block: Block = (1, 128),
    power_of_two: bool = False,
) -> Quantized:
    """`quantize(activation(gate) * up)` in one pass, with fp32 in between.

    `activation` is as for `moe`: a name, a `GatedActivation`, `f(gate)` or `f(gate, up)`.
    """
    mode, block_cols = _format(dtype, block, power_of_two)
    bits, *gating = gating_of(activation)
    op = _CUSTOM if callable(activation) else _GATED
    return Quantized(*call(op, (gate, mode + bits, block_cols, up, *gating)))


def _norm(x: Tensor, bits: int, form: tuple[int, int], residual: Any, *terms: Any) -> Any:
    if residual is None:
        return Quantized(*call(_NORM, (x, form[0] + bits, form[1], *terms)))
    data, scale, total = call(_NORM_OF_SUM, (x, form[0] + bits, form[1], *terms, residual))
    return Quantized(data, scale), total


@overload
def quantize_rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    residual: None = None,
    eps: float = 1e-6,
    dtype: torch.dtype = torch.float8_e4m3fn,
    block: Block = (1, 128),
    power_of_two: bool = False,
) -> Quantized: ...
@overload
def quantize_rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    residual: Tensor,
    eps: float = 1e-6,
    dtype: torch.dtype = torch.float8_e4m3fn,
    block: Block = (1, 128),
    power_of_two: bool = False,
) -> tuple[Quantized, Tensor]: ...
def quantize_rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    dtype: torch.dtype = torch.float8_e4m3fn,
    block: Block = (1, 128),
    power_of_two: bool = False,
) -> Any:
    """`quantize(x / sqrt(mean(x * x) + eps) * weight)` along the last axis, in one pass.

    With a `residual`, `x + residual` takes the place of `x`, and is returned too.
    """
    form = _format(dtype, block, power_of_two)
    return _norm(x, 0, form, residual, weight, None, modes.as_float("eps", eps))


@overload
def quantize_layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    residual: None = None,
    eps: float = 1e-5,
    dtype: torch.dtype = torch.float8_e4m3fn,
    block: Block = (1, 128),
    power_of_two: bool = False,
) -> Quantized: ...
@overload
def quantize_layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    residual: Tensor,
    eps: float = 1e-5,
    dtype: torch.dtype = torch.float8_e4m3fn,
    block: Block = (1, 128),
    power_of_two: bool = False,
) -> tuple[Quantized, Tensor]: ...
def quantize_layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    dtype: torch.dtype = torch.float8_e4m3fn,
    block: Block = (1, 128),
    power_of_two: bool = False,
) -> Any:
    """Like `quantize_rms_norm`, but subtracts each row's mean first and adds `bias` last."""
    form = _format(dtype, block, power_of_two)
    return _norm(x, SUBTRACT_MEAN, form, residual, weight, bias, modes.as_float("eps", eps))
