"""Torch's operators and functions, by name, as the steps of a formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch.fx import Proxy


def _step(name: str, *operands: Any) -> Any:
    tracer: Any = next(x for x in operands if isinstance(x, Proxy)).tracer
    return tracer.record(name, *operands)


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda x: _step(name, x)


def _binary(name: str) -> Callable[[Any, Any], Any]:
    return lambda x, other: _step(name, x, other)


def _require_options(name: str, *options: Any) -> None:
    """As torch does. A wrapper that hides the function's signature would hand it the up value."""
    if any(isinstance(option, Proxy) for option in options):
        raise TypeError(f"it gives {name} a value as an option; write lambda gate: {name}(gate)")


def _pow(x: Any, exponent: Any) -> Any:
    if not isinstance(exponent, Proxy) and exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    return _step("pow", x, exponent)


def _where(condition: Any, input: Any, other: Any) -> Any:
    return _step("where", condition, input, other)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise TypeError("it calls clamp with neither min nor max")
    raised = x if min is None else _step("maximum", x, min)
    return raised if max is None else _step("minimum", raised, max)


def _full_like(x: Any, fill_value: Any) -> Any:
    return x.tracer.value_of(fill_value)


def _leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    _require_options("leaky_relu", negative_slope)
    return _where(x > 0.0, x, x * negative_slope)


def _elu(x: Any, alpha: Any = 1.0) -> Any:
    _require_options("elu", alpha)
    return _where(x > 0.0, x, alpha * x.expm1())


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        return x * (math.sqrt(8 / math.pi) * x * (1.0 + 0.044715 * x * x)).sigmoid()
    if approximate != "none":
        raise ValueError(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")
    return 0.5 * x * (1.0 + (x * math.sqrt(0.5)).erf())


def _softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    _require_options("softplus", beta, threshold)
    scaled = x * beta
    return _where(scaled > threshold, x, scaled.exp().log1p() / beta)


_OF_ONE = "abs cos erf exp expm1 log log1p neg rsqrt sigmoid sin sqrt tanh"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in _OF_ONE.split()},
    **{name: _binary(name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")},
    "max": _binary("maximum"),
    "min": _binary("minimum"),
    "pow": _pow,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "where": _where,
    "clamp": _clamp,
    "clip": _clamp,
    "full_like": _full_like,
    "zeros_like": lambda x: _full_like(x, 0.0),
    "ones_like": lambda x: _full_like(x, 1.0),
    "relu": lambda x: _clamp(x, min=0.0),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "silu": lambda x: x * x.sigmoid(),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda x: x * _softplus(x).tanh(),
}
# Those of the `operator` module that torch names otherwise.
OPERATORS: dict[str, Callable[..., Any]] = {
    "truediv": _binary("div"),
    "and_": _binary("mul"),
    "or_": _binary("maximum"),
    "invert": lambda x: x == 0.0,
    "eq": _binary("equal"),
    "ne": lambda x, other: 1.0 - _step("equal", x, other),
    "lt": _binary("less"),
    "le": _binary("less_equal"),
    "gt": lambda x, other: _step("less", other, x),
    "ge": lambda x, other: _step("less_equal", other, x),
}
