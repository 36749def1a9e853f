"""DeepGEMM's casts, which take an amax below 1e-4 as 1e-4. Those to FP8 are native."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._base import modes
from ..._base.calls import call
from ..._base.transforms import refuse_hidden_derivatives
from ..._quantize.packed import require_tensor, unpack
from ..._quantize.quantized import HIGH_FLOOR, POWER_OF_TWO, QUANTIZE, dequantize
from .._arguments import PLAIN, require_block, tensor
from .._exponents import MANTISSA_BITS, PER_WORD, bytes_of, powers_of
from . import _fp4

_Size = TypeVar("_Size", int, Tensor)
_GRANULARITIES = {32: 32, 64: 64, 128: 128}
_WHOLE_AXIS = -1
_LEAST_AMAX = 1e-4


def ceil_div(x: _Size, y: int) -> _Size:
    return (x + (y - 1)) // y


def align(x: _Size, y: int) -> _Size:
    return ceil_div(x, y) * y


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Each magnitude, rounded up to a power of two that is a normal fp32 number."""
    bits = x.float().abs().clamp(2.0**-126, 2.0**127).view(torch.int32)
    return align(bits, 1 << MANTISSA_BITS).view(torch.float32)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """The exponents of four neighbouring fp32 powers of two in each int32."""
    if tensor("x", x).dtype != torch.float32:
        raise TypeError(f"x has dtype {x.dtype}, but must be torch.float32")
    if x.dim() == 0 or x.shape[-1] % 4:
        raise ValueError(f"x has shape {list(x.shape)}, but 4 must divide its last size")
    return (x.view(torch.int32) >> MANTISSA_BITS).byte().contiguous().view(torch.int32)


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    return powers_of(bytes_of(packed_sf))


def _require_packable(use_ue8m0: bool, use_packed_ue8m0: bool) -> None:
    if use_packed_ue8m0 and not use_ue8m0:
        raise ValueError(
            "use_packed_ue8m0 is set, but only scales made with use_ue8m0 can be packed"
        )


def _packed(scale: Tensor) -> Tensor:
    return pack_ue8m0_to_int(F.pad(scale, (0, -scale.shape[-1] % PER_WORD), value=1.0))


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
    _require_packable(use_ue8m0, use_packed_ue8m0)
    data, scale = _cast(x, use_ue8m0, 1, modes.choose("gran_k", gran_k, _GRANULARITIES))
    return data, _packed(scale) if use_packed_ue8m0 else scale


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


def per_token_cast_to_fp4(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """To e2m1 in blocks of 1 x `gran_k`. Each int8 holds two values, the first in its low bits."""
    require_tensor("x", x, PLAIN)
    rows, columns = tensor("x", x, 2).shape
    if columns % 2:
        raise ValueError(f"x has shape {list(x.shape)}, but its last size must be even")
    _require_packable(use_ue8m0, use_packed_ue8m0)
    count = ceil_div(columns, modes.choose("gran_k", gran_k, _GRANULARITIES))
    blocks = F.pad(x.detach().float(), (0, -columns % gran_k)).reshape(rows, count, gran_k)
    scale = blocks.abs().amax(-1).clamp(min=_LEAST_AMAX) / _fp4.LARGEST
    scale = torch.where(scale.isfinite(), ceil_to_ue8m0(scale), scale) if use_ue8m0 else scale
    codes = _fp4.nearest_codes(blocks * scale.reciprocal()[..., None]).flatten(1)[:, :columns]
    return _fp4.to_bytes(codes), _packed(scale) if use_packed_ue8m0 else scale


def cast_back_from_fp4(
    packed: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Tensor:
    """Undoes `per_token_cast_to_fp4`, in fp32."""
    shape = _fp4.from_bytes("packed", packed).shape
    count = ceil_div(shape[1], modes.choose("gran_k", gran_k, _GRANULARITIES))
    sf = tensor("sf", sf, 2)
    sf = unpack_ue8m0_from_int(sf)[:, :count] if use_packed_ue8m0 else sf
    require_block("sf", shape, sf, (1, gran_k))
    return dequantize(_fp4.from_bytes("packed", packed, sf), torch.float32)


def transpose_packed_fp4(a: Tensor) -> Tensor:
    """The transposed matrix, again packed along its rows."""
    codes = unpack(_fp4.from_bytes("a", a))
    if a.shape[0] % 2:
        raise ValueError(f"a has shape {list(a.shape)}, but its first size must be even")
    return _fp4.to_bytes(codes.t())
