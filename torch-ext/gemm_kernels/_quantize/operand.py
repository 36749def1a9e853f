"""Operands as users give them, and as ops take them."""

from __future__ import annotations

from typing import Any, NamedTuple, Optional, Union

from torch import Tensor

from .packed import Packed, form_of, packing_of
from .sparse import Sparse24

Operand = Union[Tensor, Packed, tuple[Tensor, Optional[Tensor]]]

_PAIRS = (tuple, list)


class Parts(NamedTuple):
    """An operand as the arguments of an op: `GK_PARTS` in binding/library.h.

    The op checks that the tensors are tensors.
    """

    data: Tensor
    scale: Tensor | None
    zero_point: Tensor | None
    order: Tensor | None
    global_scale: Tensor | None
    packing: int  # as `packing_of` gives it, or 0

    def pair(self) -> Any:
        """Undoes `parts_of`, as far as `split`."""
        if not self.packing:
            return self.data, self.scale
        format, axis, padding, compute_dtype = form_of(self.packing)
        terms = self.scale, self.zero_point, self.order
        fields: Any = (*terms, axis, padding, self.global_scale, compute_dtype)
        return Packed(self.data, format, *fields), None


def split(name: str, operand: Any) -> Any:
    """The data and the scale, which may be None. The op checks that they are tensors."""
    if not isinstance(operand, _PAIRS):
        if type(operand) is Sparse24:
            raise TypeError(
                f"{name} is a Sparse24, but only gemm's b, linear's weight and dequantize take "
                "one; dequantize it first"
            )
        return operand, None
    if len(operand) != 2:
        raise TypeError(
            f"{name} is a {type(operand).__name__} of length {len(operand)}, "
            "but must be a tensor or a (data, scale) pair"
        )
    return operand


def parts_of(name: str, operand: Any) -> Parts:
    data, scale = split(name, operand)
    if isinstance(data, Packed):
        return Parts(*packed_parts(name, data, scale))
    return Parts(data, scale, None, None, None, 0)


def packed_parts(name: str, packed: Packed, scale: object) -> tuple[Any, ...]:
    """The fields of `Parts`, for calls that cannot spare the host time to name them."""
    if scale is not None:
        raise TypeError(f"{name} pairs a Packed with a scale; give the scale to the Packed itself")
    data, axis = packed.data, packed.axis
    if data.stride()[axis] != 1:
        data = data.transpose(axis, -1).contiguous().transpose(axis, -1)
    return (
        data,
        packed.scale,
        packed.zero_point,
        packed.order,
        packed.global_scale,
        packing_of(packed),
    )
