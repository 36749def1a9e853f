"""Brings fp32 values into fp16's range for a product, by powers of two, which round nothing."""

from __future__ import annotations

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from .._quantize.packed import Packed

_AMAX_FLOOR = 1e-30
_TOP = 14  # the last exponent at which fp16 has room to round up


def _exponents(rows: Tensor) -> Tensor:
    """Of each row's largest magnitude."""
    sizes = F.pad(rows.detach().abs(), (0, 1), value=_AMAX_FLOOR)
    return sizes.amax(-1, keepdim=True).log2().floor()


def scaled_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """`rows` as fp16 values times a scale for each row."""
    scale = (_exponents(rows) - _TOP).exp2()
    return (rows / scale).half(), scale


def balanced_rows(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """fp16 matrices with the same `a.T @ b`. They overflow only if a term of it passes 10^9."""
    a, b = a.float(), b.float()
    scale = ((_exponents(a) - _exponents(b)) / 2).floor().exp2()
    return (a / scale).half(), (b * scale).half()


def scaled_int8(data: Tensor, scale: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The operand with scales that keep its values within fp16, and the factor that they lost."""
    largest = 128 * scale.float().nan_to_num(0, 0, 0).flatten()
    factor = (_exponents(largest)[0] - _TOP).exp2()
    return (data, scale.float() / factor), factor


def scaled_globally(weight: Packed) -> tuple[Packed, Tensor]:
    """The weight with global scales of 2 at most, and the factor that they lost."""
    assert weight.global_scale is not None
    factor = _exponents(weight.global_scale.nan_to_num(0, 0, 0).flatten())[0].exp2()
    return replace(weight, global_scale=weight.global_scale / factor), factor
