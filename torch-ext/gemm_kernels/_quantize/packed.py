"""Operands that are stored as codes in bytes: packing and unpacking them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._base import modes
from .formats import FORMATS

# The fields of a packing, after the format's code.
_PER_BYTE_SHIFT, _ALONG_ROWS, _PADDING_SHIFT = 16, 1 << 20, 21
_IN_FP8 = modes.FP8_TYPES[torch.float8_e4m3fn] << 24
_AXES: modes.Codes = {-1: 0, -2: _ALONG_ROWS}
_PACKINGS = {name: row.code + (8 // row.bits << _PER_BYTE_SHIFT) for name, row in FORMATS.items()}
_NAMES = {packing: name for name, packing in _PACKINGS.items()}
BLOCKS = (128, 64, 32, 16)  # of columns that share a scale, beside one and all
_WHOLE_NUMBERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def require_tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...] | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} has type {type(value).__name__}, but must be a tensor")
    if dtypes is not None and value.dtype not in dtypes:
        wanted = " or ".join([str(dtype) for dtype in dtypes])
        raise TypeError(f"{name} has dtype {value.dtype}, but must be {wanted}")


def require_compute_dtype(dtype: object, name: str, form: object) -> None:
    """`form` is a packed weight's format, or another's type."""
    if dtype != torch.float8_e4m3fn:
        raise TypeError(f"compute_dtype is {dtype!r}, but must be torch.float8_e4m3fn or None")
    is_packed_wrongly = isinstance(form, str) and FORMATS[form].bits != 4
    if is_packed_wrongly or form in (torch.float8_e5m2, torch.int8):
        raise TypeError(f"compute_dtype is {dtype}, but {name} is already {form}; pass None")


def with_unit_axes(terms: Any, shape: Sequence[int]) -> Any:
    """Scales or zero points for each row or matrix, with the last axes that they may leave out.

    The core does the same. Terms that do not fit data of `shape` are left for it to refuse.
    """
    if not isinstance(terms, Tensor):
        return terms
    missing = len(shape) - terms.dim()
    if missing not in (1, 2) or terms.dim() == 0:
        return terms
    for axis, count in enumerate(terms.shape):
        if count != shape[axis] and (count != 1 or axis != len(shape) - 2):
            return terms
    return terms[..., None] if missing == 1 else terms[..., None, None]


@dataclass(frozen=True, eq=False)
class Packed:
    """Elements of 8, 4 or 1 bits, which fill each byte of `data` from its least significant bit.

    They run along `axis`, -1 or -2, whose last `padding` places are unused. The whole stands for
    `((elements - zero_point) * scale)[..., order] * global_scale`, with blocks of scales as for
    `Quantized`, or of 16. As a weight it meets plain floats as they are, whatever its width;
    with a `compute_dtype`, products round both sides to that.
    """

    data: Tensor
    format: str
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    order: Tensor | None = None
    axis: int = -1
    padding: int = 0
    global_scale: Tensor | None = None
    compute_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        row = modes.choose("format", self.format, FORMATS)
        require_tensor("data", self.data, row.data_types)
        if self.compute_dtype is not None:
            require_compute_dtype(self.compute_dtype, "the weight", self.format)
        per_byte = 8 // row.bits
        modes.choose("axis", self.axis, _AXES)
        if self.data.dim() < -self.axis:
            raise ValueError(f"data has shape {list(self.data.shape)}, so no axis {self.axis}")
        most = per_byte - 1 if self.data.shape[self.axis] > 0 else 0
        modes.require_count("padding", self.padding, least=0, most=most)
        for name in ("scale", "zero_point", "order", "global_scale"):
            if getattr(self, name) is not None:
                require_tensor(name, getattr(self, name))
        if self.scale is not None and 0 < self.scale.dim() < self.data.dim():
            for name in ("scale", "zero_point"):
                object.__setattr__(self, name, with_unit_axes(getattr(self, name), self.shape))
        if self.global_scale is not None and 0 < self.global_scale.dim() < self.data.dim():
            object.__setattr__(self, "global_scale", with_unit_axes(self.global_scale, self.shape))

    @property
    def shape(self) -> torch.Size:
        """In elements."""
        return torch.Size(shape_in_elements(self.data, packing_of(self)))

    def t(self) -> Packed:
        """A view with the last two axes swapped."""
        if self.data.dim() < 2:
            raise ValueError(f"data has shape {list(self.data.shape)}, but t() needs two axes")
        if self.order is not None:
            raise ValueError("order is given, and describes columns only, so t() is not possible")
        if self.global_scale is not None and self.global_scale.shape[-2:].numel() > 1:
            raise ValueError("global_scale has a value for each row, so t() is not possible")
        scale, zero_point = (
            part if part is None or part.dim() < 2 else part.mT
            for part in (self.scale, self.zero_point)
        )
        axis = -2 if self.axis == -1 else -1
        return replace(self, data=self.data.mT, scale=scale, zero_point=zero_point, axis=axis)

    def to(self, device: torch.device | str | int) -> Packed:
        """The same, with every tensor on `device`."""
        scale, zero_point, order, global_scale = (
            None if part is None else part.to(device=device)
            for part in (self.scale, self.zero_point, self.order, self.global_scale)
        )
        data = self.data.to(device=device)
        return replace(
            self,
            data=data,
            scale=scale,
            zero_point=zero_point,
            order=order,
            global_scale=global_scale,
        )


def pack(
    values: Tensor,
    format: str,
    *,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Packed:
    """Packs integers along their last axis. Those outside the format's range saturate.

    For formats whose values are not integers, such as `"nf4"`, they are the codes.
    """
    require_tensor("values", values, _WHOLE_NUMBERS)
    row = modes.choose("format", format, FORMATS)
    if values.dim() == 0:
        raise ValueError("values has shape [], but must be [..., K]")
    bits, per_byte = row.bits, 8 // row.bits
    padding, mask = -values.shape[-1] % per_byte, (1 << bits) - 1
    least = -(1 << bits - 1) if row.is_signed else 0
    most = least + mask
    data = values.new_zeros(
        (*values.shape[:-1], -(-values.shape[-1] // per_byte)), dtype=torch.uint8
    )
    for place in range(per_byte):  # one at a time, to keep the copies small
        part = values[..., place::per_byte]
        if values.dtype != torch.bool:
            held = torch.iinfo(values.dtype)
            part = part.clamp(max(least, held.min), min(most, held.max))
        part = part.to(torch.int8).view(torch.uint8) & mask
        data[..., : part.shape[-1]] |= part << bits * place
    return Packed(data, format, scale, zero_point, padding=padding, global_scale=global_scale)


def unpack(packed: Packed) -> Tensor:
    """The stored elements, one to a byte: int8 for `"int4"` and `"int8"`, and otherwise uint8.

    Scales, zero points and the order are not applied; `dequantize` does that.
    """
    if not isinstance(packed, Packed):
        raise TypeError(f"packed has type {type(packed).__name__}, but must be a Packed")
    row = FORMATS[packed.format]
    if row.bits == 8:
        return packed.data.view(torch.int8 if row.is_signed else torch.uint8).clone()
    bits, sign = row.bits, 1 << row.bits - 1
    data = packed.data.transpose(packed.axis, -1)
    places = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    codes = torch.stack(places, dim=-1).flatten(-2)[..., : packed.shape[packed.axis]]
    codes = codes.transpose(packed.axis, -1)
    return (codes.view(torch.int8) ^ sign) - sign if row.is_signed else codes


def packing_of(packed: Packed) -> int:
    """All but its tensors, as `Packing` in binding/input.h reads it."""
    packing = _PACKINGS[packed.format] + _AXES[packed.axis] + (packed.padding << _PADDING_SHIFT)
    return packing if packed.compute_dtype is None else in_fp8(packing)


def in_fp8(packing: int) -> int:
    return packing | _IN_FP8


def form_of(packing: int) -> tuple[str, int, int, torch.dtype | None]:
    """Undoes `packing_of`."""
    axis = -2 if packing & _ALONG_ROWS else -1
    compute_dtype = torch.float8_e4m3fn if packing & _IN_FP8 else None
    return _NAMES[packing % _ALONG_ROWS], axis, packing >> _PADDING_SHIFT & 7, compute_dtype


def column_major(terms: Tensor) -> Tensor:
    """Scales or zero points as products read them fastest, with neighbouring rows side by side."""
    return terms.mT.contiguous().mT


def group_of_each_block(groups: Tensor) -> Tensor:
    """Given each column's group: those of the largest blocks of scales that span no two groups."""
    columns = torch.arange(len(groups), device=groups.device)
    for block in (max(len(groups), 1), *BLOCKS):
        if torch.equal(groups, groups[columns // block * block]):
            return groups[::block]
    return groups


def shape_in_elements(data: Tensor, packing: int) -> Sequence[int]:
    if not packing:
        return data.shape
    shape, axis = [*data.shape], -2 if packing & _ALONG_ROWS else -1
    shape[axis] = shape[axis] * (packing >> _PER_BYTE_SHIFT & 15) - (packing >> _PADDING_SHIFT & 7)
    return shape
