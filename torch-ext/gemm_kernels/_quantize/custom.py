"""The ops that take a formula for their activation. The core checks and does everything else."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base import modes
from .._ops import add_op_namespace_prefix, ops
from .custom_launch import Matrix, Target, apply
from .formula import Formula

_DTYPES = {code: dtype for dtype, code in modes.OUT_TYPES.items() if dtype is not None}
_WHOLE_AXIS = -1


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
        return Matrix(self.data, _DTYPES[self.dtype], *self.sizes[:2], *self.strides[:2])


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
        return Target(self.data[0].matrix(), self.scale[0].matrix(), _block(self.block_cols))


_GateCallback = ctypes.CFUNCTYPE(
    ctypes.c_int32,
    ctypes.c_void_p,
    ctypes.POINTER(_Tensor),
    ctypes.POINTER(_Tensor),
    ctypes.POINTER(_Operand),
    ctypes.c_void_p,
)


def _block(code: int) -> int | None:
    return None if code == _WHOLE_AXIS else code


def _quantize_custom(
    gate: Tensor, mode: int, block: int, up: Tensor, steps: str, constants: list[float]
) -> tuple[Tensor, Tensor]:
    # Only planning, the built-in op checks the arguments and makes the results.
    data, scale = ops.quantize_gated.default(gate, mode | modes.PLAN_ONLY, block, up, None)
    if data.numel() > 0:
        rows = [tensor.reshape(-1, tensor.shape[-1]) for tensor in (gate, up, data, scale)]
        gates, ups, values, scales = map(Matrix.of, rows)
        target = Target(values, scales, _block(block), bool(mode & modes.VARIANT))
        apply(Formula(steps, constants), gates, ups, target, gate.device)
    return data, scale


def _moe_custom(*arguments: Any) -> Tensor:
    *layer, steps, constants = arguments
    formula, device = Formula(steps, constants), layer[0].device
    failures = []

    def fill(user_data: Any, gate: Any, up: Any, out: Any, stream: Any) -> int:
        try:
            apply(formula, gate[0].matrix(), up[0].matrix(), out[0].target(), device)
        except BaseException as error:  # which ctypes would print and drop
            failures.append(error)
        return len(failures)

    callback = _GateCallback(fill)
    try:
        address = ctypes.cast(callback, ctypes.c_void_p).value
        result: Tensor = ops.moe_with_callback.default(*layer, address)
    except RuntimeError:
        if failures:
            raise failures.pop() from None
        raise
    return result


def _define(name: str, like: Any, function: Callable[..., Any]) -> Any:
    """An op with the arguments of `like`, but a formula in place of the last."""
    if not hasattr(ops, name):  # one binary may be imported under two module names
        schema = str(like._schema).replace("float[]? activation", "str steps, float[] constants")
        qualified = add_op_namespace_prefix(name)
        torch.library.define(qualified, schema[schema.index("(") :])
        torch.library.impl(qualified, "CompositeExplicitAutograd", function)
    return getattr(ops, name).default


quantize_custom = _define("quantize_custom", ops.quantize_gated.default, _quantize_custom)
moe_custom = _define("moe_custom", ops.moe.default, _moe_custom)
