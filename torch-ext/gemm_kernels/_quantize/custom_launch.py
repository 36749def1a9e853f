"""Applies a formula to matrices in raw memory: by a kernel on CUDA, and by torch on the CPU."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.errors import UnsupportedError
from .formula import Formula
from .kernel_variant import CHUNK, Variant
from .quantized import quantize

_MOST_BLOCKS = 2**31 - 1


class Matrix(NamedTuple):
    """Memory that the caller keeps alive. It is not empty, and its strides count elements."""

    address: int
    dtype: torch.dtype
    rows: int
    cols: int
    row_stride: int
    col_stride: int

    @staticmethod
    def of(tensor: Tensor) -> Matrix:
        (rows, cols), (row_stride, col_stride) = tensor.shape, tensor.stride()
        return Matrix(tensor.data_ptr(), tensor.dtype, rows, cols, row_stride, col_stride)

    def on_cpu(self) -> Tensor:
        span = (self.rows - 1) * self.row_stride + (self.cols - 1) * self.col_stride + 1
        memory = (ctypes.c_char * (span * self.dtype.itemsize)).from_address(self.address)
        flat = torch.frombuffer(memory, dtype=self.dtype)
        return flat.as_strided((self.rows, self.cols), (self.row_stride, self.col_stride))

    def has_whole_chunks(self, col_stride: int = 1) -> bool:
        alignment = min(16, CHUNK * self.dtype.itemsize)
        row_bytes = self.row_stride * self.dtype.itemsize if self.rows > 1 else 0
        is_aligned = (self.address | row_bytes) % alignment == 0
        return is_aligned and self.col_stride == col_stride and self.cols % CHUNK == 0


class Target(NamedTuple):
    """FP8 values have fp32 scales, one for each `block` columns of a row, or for all if None."""

    values: Matrix
    scales: Matrix | None = None
    block: int | None = CHUNK
    power_of_two: bool = False


def _condition(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: compare(x, y).float()


_NAMED_AS_IN_TORCH = (
    "abs add cos div erf exp expm1 log log1p maximum minimum mul neg pow rsqrt sigmoid sin sqrt "
    "sub tanh"
)
_CPU_PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    "constant": lambda value: torch.tensor(value, dtype=torch.float32, device="cpu"),
    "result": lambda x: x,
    "less": _condition(torch.lt),
    "less_equal": _condition(torch.le),
    "equal": _condition(torch.eq),
    "where": lambda condition, chosen, other: torch.where(condition != 0, chosen, other),
    **{name: getattr(torch, name) for name in _NAMED_AS_IN_TORCH.split()},
}


def _apply_on_cpu(formula: Formula, gate: Matrix, up: Matrix, target: Target) -> None:
    result = formula.evaluate(_CPU_PRIMITIVES, gate.on_cpu().float(), up.on_cpu().float())
    result = result.expand(gate.rows, gate.cols)
    if target.scales is not None:
        result, scale = quantize(
            result, target.values.dtype, block=(1, target.block), power_of_two=target.power_of_two
        )
        target.scales.on_cpu().copy_(scale)
    target.values.on_cpu().copy_(result)


def access_for(gate: Matrix, up: Matrix, out: Matrix) -> str:
    if not out.has_whole_chunks():
        return "strided"
    if gate.has_whole_chunks() and up.has_whole_chunks():
        return "whole"
    beside_gate = gate._replace(address=gate.address + gate.dtype.itemsize)
    return "alternating" if up == beside_gate and gate.has_whole_chunks(2) else "strided"


def _dsl() -> Any:
    try:
        from . import cute_kernel
    except ImportError as error:
        raise UnsupportedError(
            f"activation is a function, which on CUDA needs nvidia-cutlass-dsl 4.3.5 or later "
            f"({error}); install it, or name a built-in activation"
        ) from error
    return cute_kernel


_kernels: dict[object, Any] = {}
_compiler = threading.Lock()


def _kernel_for(variant: Variant) -> Any:
    """Nothing is evicted, since a captured graph may hold any kernel."""
    steps, constants = variant.formula
    key = (steps, *map(float.hex, constants), *variant[1:])  # by bits, for NaN and -0
    if key not in _kernels:
        with _compiler:
            if key not in _kernels:
                _kernels[key] = _dsl().compile_kernel(variant)
    return _kernels[key]


def _apply_on_cuda(formula: Formula, gate: Matrix, up: Matrix, target: Target) -> None:
    out, scales = target.values, target.scales or target.values
    if out.rows * -(-out.cols // (32 * CHUNK)) > _MOST_BLOCKS:
        raise UnsupportedError(f"gate has {out.rows} rows, too many for one launch; split the call")
    major, minor = torch.cuda.get_device_capability()
    variant = Variant(
        formula,
        gate.dtype,
        out.dtype,
        target.block,
        target.power_of_two,
        access_for(gate, up, out),
        f"sm_{major}{minor}{'a' if major >= 9 else ''}",  # or the DSL would not run it here
    )
    numbers = [n for m in (gate, up, out, scales) for n in (m.address, m.row_stride, m.col_stride)]
    dsl = _dsl()
    _kernel_for(variant)(dsl.Numbers([*numbers, out.rows, out.cols]), dsl.current_stream())


def apply(formula: Formula, gate: Matrix, up: Matrix, target: Target, device: torch.device) -> None:
    """Fills `target` from `gate` and `up`, which have one type."""
    if device.type == "cpu":
        return _apply_on_cpu(formula, gate, up, target)
    with torch.cuda.device(device):
        _apply_on_cuda(formula, gate, up, target)
