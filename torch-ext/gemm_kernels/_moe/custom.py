"""A layer whose activation is a formula. The core calls back for it, and does everything else."""

from __future__ import annotations

import ctypes
from typing import Any

from torch import Tensor

from .._base import modes
from .._ops import ops
from .._quantize.custom import block_of
from .._quantize.custom_launch import Matrix, Target, apply
from .._quantize.formula import Formula


class _Tensor(ctypes.Structure):
    """gk_tensor"""

    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )

    def matrix(self) -> Matrix:
        dtype = modes.DTYPES[self.dtype]
        assert dtype is not None
        return Matrix(self.data, dtype, *self.sizes[:2], *self.strides[:2])


class _Operand(ctypes.Structure):
    """gk_operand"""

    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("data", ctypes.POINTER(_Tensor)),
        ("scale", ctypes.POINTER(_Tensor)),
        ("block_rows", ctypes.c_int32),
        ("block_cols", ctypes.c_int32),
    )

    def target(self) -> Target:
        if not self.scale:
            return Target(self.data[0].matrix())
        return Target(self.data[0].matrix(), self.scale[0].matrix(), block_of(self.block_cols))


_GateCallback = ctypes.CFUNCTYPE(
    ctypes.c_int32,
    ctypes.c_void_p,
    ctypes.POINTER(_Tensor),
    ctypes.POINTER(_Tensor),
    ctypes.POINTER(_Operand),
    ctypes.c_void_p,
)


def moe_by_formula(out: Tensor, x: Tensor, *arguments: Any) -> None:
    *layer, steps, constants = arguments
    formula = Formula(steps, constants)
    failures = []

    def fill(user_data: Any, gate: Any, up: Any, out: Any, stream: Any) -> int:
        try:
            apply(formula, gate[0].matrix(), up[0].matrix(), out[0].target(), x.device)
        except BaseException as error:  # which ctypes would print and drop
            failures.append(error)
        return len(failures)

    callback = _GateCallback(fill)
    try:
        address = ctypes.cast(callback, ctypes.c_void_p).value
        ops.moe_with_callback.default(out, x, *layer, address)
    except RuntimeError:
        if failures:
            raise failures.pop() from None
        raise
