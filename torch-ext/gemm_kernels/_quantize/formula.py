"""Records a user's activation as a formula: plain data, which each back end evaluates its own way.

torch.fx traces the function, and each call that it sees becomes steps at once.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.fx import Graph, Proxy
from torch.fx.proxy import TracerBase

from .arity import gated_by
from .formula_steps import FUNCTIONS, OPERATORS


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


class _Value(Proxy):
    """Stands for one fp32 element. Its `node` is its number in the formula."""

    def __float__(self) -> NoReturn:
        raise TypeError("it turns a value into a Python number; use torch's functions, not math's")


class _Tracer(TracerBase):
    """Adds no nodes to its graph: that would take five times as long, on every call."""

    graph = Graph()

    def __init__(self) -> None:
        self.steps: list[str] = []
        self.constants: list[float] = []

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, **_: Any) -> Any:  # type: ignore[override]
        name = target if kind == "call_method" else target.__name__
        options = dict(kwargs)
        if options.pop("inplace", False):
            raise TypeError(f"it calls {name} in place")
        if kind == "call_method" and name == "where":  # the function takes the condition first
            options["input"], *args = args
            options.update(zip(("condition", "other"), args))
            args = ()
        steps = FUNCTIONS.get(name) or OPERATORS.get(name)
        if steps is None:
            name = args[1] if target is getattr else name
            known = ", ".join(sorted(FUNCTIONS))
            raise TypeError(f"it uses {name}, but may use only operators and {known}")
        return steps(*args, **options)

    def to_bool(self, obj: Proxy) -> NoReturn:
        raise TypeError(
            "it branches on a value; use torch.where, torch.maximum or clamp, with & and |"
        )

    def value(self, number: Any) -> _Value:
        return _Value(number, self)

    def record(self, name: str, *operands: Any) -> _Value:
        self.steps.append(" ".join([name] + [str(self.value_of(x).node) for x in operands]))
        return self.value(len(self.steps) + 1)

    def value_of(self, operand: Any) -> Proxy:
        if isinstance(operand, Proxy):
            if operand.tracer is not self:
                raise TypeError("it uses a value that was kept from an earlier call")
            return operand
        if not isinstance(operand, (float, int)):
            raise TypeError(
                f"it uses a {type(operand).__name__}, but may use only Python numbers and values "
                "computed from gate and up"
            )
        self.constants.append(float(operand))
        return self.record("constant")


def _record(function: Callable[..., Any]) -> Formula:
    tracer = _Tracer()
    result = gated_by(function, tracer.value(0), tracer.value(1))
    if not isinstance(result, Proxy):
        raise TypeError(f"it returns a {type(result).__name__}, not a value made from gate and up")
    tracer.record("result", result)
    return Formula(";".join(tracer.steps), tracer.constants)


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
