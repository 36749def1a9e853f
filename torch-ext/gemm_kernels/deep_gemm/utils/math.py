"""DeepGEMM's casts, on the native quantiser. They take an amax below 1e-4 as 1e-4."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..._base import modes
from ..._base.calls import call
from ..._base.transforms import refuse_hidden_derivatives
from ..._quantize.quantized import HIGH_FLOOR, POWER_OF_TWO, QUANTIZE
from .._arguments import tensor

_Size = TypeVar("_Size", int, Tensor)
_GRANULARITIES = {32: 32, 64: 64, 128: 128}
_WHOLE_AXIS = -1
_MANTISSA_BITS = 23


def ceil_div(x: _Size, y: int) -> _Size:
    return (x + (y - 1)) // y


def align(x: _Size, y: int) -> _Size:
    return ceil_div(x, y) * y


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Each magnitude, rounded up to a power of two that is a normal fp32 number."""
    bits = x.float().abs().clamp(2.0**-126, 2.0**127).view(torch.int32)
    return align(bits, 1 << _MANTISSA_BITS).view(torch.float32)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """The exponents of four neighbouring fp32 powers of two in each int32."""
    if tensor("x", x).dtype != torch.float32:
        raise TypeError(f"x has dtype {x.dtype}, but must be torch.float32")
    if x.dim() == 0 or x.shape[-1] % 4:
        raise ValueError(f"x has shape {list(x.shape)}, but 4 must divide its last size")
    return (x.view(torch.int32) >> _MANTISSA_BITS).byte().contiguous().view(torch.int32)


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    return (packed_sf.contiguous().view(torch.uint8).int() << _MANTISSA_BITS).view(torch.float32)


def _cast(x: Tensor, use_ue8m0: bool, block_rows: int, block_cols: int) -> tuple[Tensor, Tensor]:
    mode = modes.FP8_TYPES[torch.float8_e4m3fn] + HIGH_FLOOR
    mode += POWER_OF_TWO if use_ue8m0 else 0
    refuse_hidden_derivatives((x,))
    data, scale = call(
        QUANTIZE, (tensor("x", x, 2).detach(), mode, block_rows, block_cols), unseen=True
    )
    return data, scale.contiguous()


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """In blocks of 1 x `gran_k`. `use_ue8m0` rounds the scales up to powers of two."""
    if use_packed_ue8m0 and not use_ue8m0:
        raise ValueError(
            "use_packed_ue8m0 is set, but only scales made with use_ue8m0 can be packed"
        )
    data, scale = _cast(x, use_ue8m0, 1, modes.choose("gran_k", gran_k, _GRANULARITIES))
    return data, pack_ue8m0_to_int(scale) if use_packed_ue8m0 else scale


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """In blocks of `gran_k` x 1."""
    return _cast(x, use_ue8m0, modes.choose("gran_k", gran_k, _GRANULARITIES), 1)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """In blocks of `gran_k` x `gran_k`."""
    side = modes.choose("gran_k", gran_k, _GRANULARITIES)
    return _cast(x, use_ue8m0, side, side)


def per_custom_dims_cast_to_fp8(
    x: Tensor, dims: Sequence[int], use_ue8m0: bool
) -> tuple[Tensor, Tensor]:
    """With a scale for each index of the axes `dims`. The scale has no axes of size 1."""
    for axis in dims:
        modes.require_count("an axis in dims", axis, least=0, most=tensor("x", x).dim() - 1)
    kept = tuple(sorted(set(dims)))
    front = tuple(range(len(kept)))
    moved = x.movedim(kept, front)
    leading, rest = moved.shape[: len(kept)], moved.shape[len(kept) :]
    data, scale = _cast(
        moved.reshape(math.prod(leading), math.prod(rest)), use_ue8m0, 1, _WHOLE_AXIS
    )
    return data.view(moved.shape).movedim(front, kept).contiguous(), scale.view(leading).squeeze()
