"""Tells an activation of one value, such as `F.elu`, from one of a gate and an up value."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F

from .._base.calls import constant_when_compiled

# Torch's own are listed: built-ins have no signature, and the compiler cannot read the others'.
_OF_ONE = (F.elu, F.leaky_relu, F.mish, F.relu, F.sigmoid, F.silu, F.tanh)
_BUILT_INS_OF_TWO = (
    *(torch.add, torch.sub, torch.mul, torch.div, torch.pow),
    *(torch.maximum, torch.minimum, torch.max, torch.min),
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow),
)


def _is_among(function: Any, known: tuple[Any, ...]) -> bool:
    return any(function is one for one in known)


@constant_when_compiled
def _parameters(code: CodeType) -> tuple[tuple[str, ...], bool]:
    """The positional ones, and whether there is `*args`. The compiler fails on `signature`."""
    return code.co_varnames[: code.co_argcount], bool(code.co_flags & inspect.CO_VARARGS)


def _takes_up(function: Any, bound: int = 0, named: tuple[str, ...] = ()) -> bool:
    """`bound` of its first parameters already have a value, and so do those that are `named`."""
    if isinstance(function, functools.partial):
        return _takes_up(function.func, bound + len(function.args), (*named, *function.keywords))
    if isinstance(function, torch.nn.Module):
        return _takes_up(function.forward, bound, named)
    if isinstance(function, MethodType):
        return _takes_up(function.__func__, bound + 1, named)
    if isinstance(function, BuiltinFunctionType):
        return _is_among(function, _BUILT_INS_OF_TWO) and not bound and not named
    if _is_among(function, _OF_ONE):
        return False
    if not isinstance(function, FunctionType):
        call = type(function).__call__
        return not isinstance(call, FunctionType) or _takes_up(call, bound + 1, named)

    names, takes_any = _parameters(function.__code__)
    if len(names) < bound + 2:
        if takes_any and hasattr(function, "__wrapped__"):
            return _takes_up(function.__wrapped__, bound, named)
        return bool(takes_any)
    second, defaults = names[bound + 1], function.__defaults__ or ()
    place = bound + 1 - (len(names) - len(defaults))
    if second in named:
        return False
    if place < 0 or second == "up":
        return True
    if defaults[place] is None:
        raise TypeError(
            f"its parameter {second} may be the up value or an option; name it up, or bind it"
        )
    return False


def gated_by(function: Callable[..., Any], gate: Any, up: Any) -> Any:
    """`function(gate, up)`, or `function(gate) * up` if any further parameter is an option."""
    return function(gate, up) if _takes_up(function) else function(gate) * up
