"""An op's small choices travel in one integer, which `Mode` in binding/invoke.h unpacks."""

from __future__ import annotations

from numbers import Real
from typing import Any, TypeVar

import torch

Codes = dict[Any, int]
_Choice = TypeVar("_Choice")

TYPE_MASK = 0xFF  # of the result; 0 for the op's default
FUNCTION_SHIFT = 8  # of a byte with the code of an activation or the like
BATCH_INVARIANT = 1 << 16
PLAN_ONLY = 1 << 17

# The codes are those of gemm_kernels/base.h.
PLAIN_TYPES: Codes = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
FP8_TYPES: Codes = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}
QUANTIZED_TYPES: Codes = {**FP8_TYPES, torch.int8: 9}
OUT_TYPES = {None: 0, **PLAIN_TYPES, **QUANTIZED_TYPES, torch.uint8: 10, torch.int32: 7}
DTYPES = {code: dtype for dtype, code in OUT_TYPES.items()}


def switch(number: int) -> int:
    """A bit whose meaning the op chooses."""
    return 1 << 18 + number


def functions(codes: Codes) -> Codes:
    return {name: code << FUNCTION_SHIFT for name, code in codes.items()}


GATES = functions({"relu": 1, "gelu": 2, "gelu_tanh": 3, "silu": 4, "relu2": 5})
ACTIVATIONS = {None: 0, **GATES}


def choose(
    name: str, value: object, table: dict[Any, _Choice], error: type[Exception] = ValueError
) -> _Choice:
    """The entry for `value`, or an error that lists the choices."""
    try:
        return table[value]
    except (KeyError, TypeError):
        pass
    raise error(f"{name} is {value!r}, but must be one of {', '.join(map(repr, table))}")


def product_mode(activation: object, out_dtype: object, batch_invariant: bool) -> int:
    mode = BATCH_INVARIANT if batch_invariant else 0
    if activation is not None:
        mode += choose("activation", activation, ACTIVATIONS)
    if out_dtype is not None:
        mode += choose("out_dtype", out_dtype, OUT_TYPES, TypeError)
    return mode


def require_count(name: str, value: object, least: int = 1, most: int = 2**31 - 1) -> None:
    """For integers that the C ABI would narrow, or read as a request for the default."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is {value!r}, but must be an int")
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, but must be {least} to {most}")


def as_float(name: str, value: Any, wanted: str = "a Python number") -> float:
    """Torch would take a tensor for a float too, and wait for the GPU to read it."""
    if isinstance(value, (float, int, Real)):
        return float(value)
    raise TypeError(f"{name} has type {type(value).__name__}, but must be {wanted}")
