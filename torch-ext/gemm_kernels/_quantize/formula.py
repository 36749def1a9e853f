"""Records a user's activation as a formula: plain data, which each back end evaluates its own way.

The function is called with stand-ins that note what is done to them.
"""

from __future__ import annotations

import math
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from .arity import gated_by


class Formula(NamedTuple):
    """Values 0 and 1 are gate and up, and each step makes the next, as in "sigmoid 0;mul 2 1".

    The step "constant" takes the next constant. A condition is a value that is 1 or 0.
    """

    steps: str
    constants: Sequence[float]

    def evaluate(self, primitives: Mapping[str, Callable[..., Any]], gate: Any, up: Any) -> Any:
        values, constants = [gate, up], iter(self.constants)
        for name, *inputs in map(str.split, self.steps.split(";")):
            operands = [next(constants)] if name == "constant" else [values[int(i)] for i in inputs]
            values.append(primitives[name](*operands))
        return values[-1]


class _Tape:
    def __init__(self) -> None:
        self.steps: list[str] = []
        self.constants: list[float] = []

    def record(self, name: str, *operands: Any) -> _Value:
        self.steps.append(" ".join([name] + [str(self.value_of(x).index) for x in operands]))
        return _Value(self, len(self.steps) + 1)

    def value_of(self, operand: Any) -> _Value:
        if isinstance(operand, _Value):
            if operand.tape is not self:
                raise TypeError("it uses a value that was kept from an earlier call")
            return operand
        if not isinstance(operand, (float, int)):
            raise TypeError(
                f"it uses a {type(operand).__name__}, but may use only Python numbers and values "
                "computed from gate and up"
            )
        self.constants.append(float(operand))
        return self.record("constant")


def _step(name: str, *operands: Any) -> _Value:
    return next(x for x in operands if isinstance(x, _Value)).tape.record(name, *operands)


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda x: _step(name, x)


def _binary(name: str) -> Callable[[Any, Any], Any]:
    return lambda x, other: _step(name, x, other)


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    return lambda x, other: _step(name, other, x)


def _require_options(name: str, *options: Any) -> None:
    """As torch does. A wrapper that hides the function's signature would hand it the up value."""
    if any(isinstance(option, _Value) for option in options):
        raise TypeError(f"it gives {name} a value as an option; write lambda gate: {name}(gate)")


class _Value:
    """Stands for one fp32 element. Its methods serve for torch's functions of the same name too."""

    def __init__(self, tape: _Tape, index: int) -> None:
        self.tape = tape
        self.index = index

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        options = {key: value for key, value in (kwargs or {}).items() if key != "inplace"}
        if kwargs and kwargs.get("inplace"):
            raise TypeError(f"it calls {name} in place")
        if name == "where":  # the function takes the condition first, and the method second
            return _step("where", *args, *[options[k] for k in ("input", "other") if k in options])
        if not hasattr(cls, name):
            _refuse(name)
        return getattr(cls, name)(*args, **options)

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(name, AttributeError)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "it branches on a value; use torch.where, torch.maximum or clamp, with & and |"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("it turns a value into a Python number; use torch's functions, not math's")

    __add__ = __radd__ = add = _binary("add")
    __mul__ = __rmul__ = __and__ = mul = _binary("mul")
    __sub__ = sub = _binary("sub")
    __rsub__ = _reflected("sub")
    __truediv__ = div = _binary("div")
    __rtruediv__ = _reflected("div")
    __rpow__ = _reflected("pow")
    __lt__ = _binary("less")
    __gt__ = _reflected("less")
    __le__ = _binary("less_equal")
    __ge__ = _reflected("less_equal")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __or__ = maximum = max = _binary("maximum")
    minimum = min = _binary("minimum")
    __abs__ = abs = _unary("abs")
    __neg__ = neg = _unary("neg")
    cos = _unary("cos")
    erf = _unary("erf")
    exp = _unary("exp")
    expm1 = _unary("expm1")
    log = _unary("log")
    log1p = _unary("log1p")
    rsqrt = _unary("rsqrt")
    sigmoid = _unary("sigmoid")
    sin = _unary("sin")
    sqrt = _unary("sqrt")
    tanh = _unary("tanh")

    def __ne__(self, other: Any) -> Any:
        return 1.0 - (self == other)

    def __invert__(self) -> Any:
        return self == 0.0

    def pow(self, exponent: Any) -> Any:
        if not isinstance(exponent, _Value) and exponent in (2, 3):
            return self * self if exponent == 2 else self * self * self
        return _step("pow", self, exponent)

    __pow__ = pow

    def square(self) -> Any:
        return self * self

    def reciprocal(self) -> Any:
        return 1.0 / self

    def where(self, condition: Any, other: Any) -> Any:
        return _step("where", condition, self, other)

    def clamp(self, min: Any = None, max: Any = None) -> Any:
        if min is None and max is None:
            raise TypeError("it calls clamp with neither min nor max")
        raised = self if min is None else _step("maximum", self, min)
        return raised if max is None else _step("minimum", raised, max)

    clip = clamp

    def full_like(self, fill_value: Any) -> Any:
        return self.tape.value_of(fill_value)

    def zeros_like(self) -> Any:
        return self.full_like(0.0)

    def ones_like(self) -> Any:
        return self.full_like(1.0)

    def relu(self) -> Any:
        return self.clamp(min=0.0)

    def leaky_relu(self, negative_slope: Any = 0.01) -> Any:
        _require_options("leaky_relu", negative_slope)
        return self.where(self > 0.0, self * negative_slope)

    def elu(self, alpha: Any = 1.0) -> Any:
        _require_options("elu", alpha)
        return self.where(self > 0.0, alpha * self.expm1())

    def silu(self) -> Any:
        return self * self.sigmoid()

    def gelu(self, approximate: str = "none") -> Any:
        if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
            inner = math.sqrt(8 / math.pi) * self * (1.0 + 0.044715 * self * self)
            return self * inner.sigmoid()
        if approximate != "none":
            raise ValueError(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")
        return 0.5 * self * (1.0 + (self * math.sqrt(0.5)).erf())

    def softplus(self, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
        _require_options("softplus", beta, threshold)
        scaled = self * beta
        return self.where(scaled > threshold, scaled.exp().log1p() / beta)

    def mish(self) -> Any:
        return self * self.softplus().tanh()


def _refuse(name: str, error: type[Exception] = TypeError) -> NoReturn:
    known = sorted(method for method in vars(_Value) if not method.startswith("_"))
    raise error(f"it uses {name}, but may use only operators and {', '.join(known)}")


def _record(function: Callable[..., Any]) -> Formula:
    tape = _Tape()
    result = gated_by(function, _Value(tape, 0), _Value(tape, 1))
    if not isinstance(result, _Value):
        raise TypeError(f"it returns a {type(result).__name__}, not a value made from gate and up")
    tape.record("result", result)
    return Formula(";".join(tape.steps), tape.constants)


def _users_line(function: object, error: Exception) -> str:
    """The innermost line outside this package and torch, or else where `function` is defined."""
    frames = list(traceback.extract_tb(error.__traceback__))
    code = getattr(function, "__code__", None)
    if code is not None:
        frames.insert(
            0, traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
        )
    ours = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    return "".join(traceback.format_list(theirs[-1:]))


def formula_of(function: Callable[..., Any]) -> Formula:
    """Calls `function` anew each time, so that no number that it reads goes stale."""
    try:
        return _record(function)
    except Exception as error:
        line = _users_line(function, error)
        raise TypeError(f"activation cannot be compiled: {error}\n{line}".rstrip()) from error
