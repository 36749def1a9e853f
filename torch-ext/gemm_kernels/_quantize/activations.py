"""The description of a gate, and the activations' derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base import modes
from .arity import gated_by
from .formula import formula_of
from .formula_in_graph import traced_formula_of

aten = torch.ops.aten


class GatedActivation(NamedTuple):
    """How an expert combines its gate and up values. A limit or cap of None is not applied.

    With `g = min(gate, gate_limit)` and `cap(x, c) = c * tanh(x / c)`, the result is
    `min(f(g), activated_limit) * (clamp(cap(up, up_cap), -up_limit, up_limit) + up_offset)`.
    For "silu", `f(g) = cap(g, gate_cap) * sigmoid(alpha * g)`. "gelu", "gelu_tanh", "relu" and
    its square "relu2" take no `alpha` or `gate_cap`.
    """

    name: str = "silu"
    alpha: float = 1.0
    gate_limit: float | None = None
    activated_limit: float | None = None
    up_limit: float | None = None
    up_offset: float = 0.0
    gate_cap: float | None = None
    up_cap: float | None = None


Activation = Union[str, GatedActivation, Callable[..., Tensor]]


def _numbers(activation: GatedActivation) -> list[float]:
    def number(field: str, absent: float | None = None) -> float:
        value = getattr(activation, field)
        return modes.as_float("activation." + field, absent if value is None else value)

    return [
        number("alpha"),
        number("gate_limit", math.inf),
        number("activated_limit", math.inf),
        number("up_limit", math.inf),
        number("up_offset"),
        number("gate_cap", 0.0),
        number("up_cap", 0.0),
    ]


def gating_of(activation: Activation) -> tuple[Any, ...]:
    """The activation's bits of the mode, and then the last arguments of its op."""
    if callable(activation):
        record = traced_formula_of if torch.compiler.is_dynamo_compiling() else formula_of
        return (0, *record(activation))
    if isinstance(activation, GatedActivation):
        return modes.choose("activation", activation.name, modes.GATES), _numbers(activation)
    return modes.choose("activation", activation, modes.GATES), None


def without_up(activation: Activation) -> Activation:
    """For experts without a gate, where a function takes one value. The core sees to the others."""
    if callable(activation):
        return lambda gate, up: activation(gate)
    return activation


def activate(name: str, x: Tensor) -> Tensor:
    if name == "relu":
        return F.relu(x)
    if name == "relu2":
        return F.relu(x) * F.relu(x)
    if name == "silu":
        return F.silu(x)
    return F.gelu(x, approximate="tanh" if name == "gelu_tanh" else "none")


def activation_gradient(name: str, gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient of the activation's input `x`, given that of its result."""
    result: Tensor
    if name == "relu":
        result = aten.threshold_backward(gradient, x, 0)
    elif name == "relu2":
        result = aten.threshold_backward(gradient * (2 * x), x, 0)
    elif name == "silu":
        result = aten.silu_backward(gradient, x)
    else:
        approximate = "tanh" if name == "gelu_tanh" else "none"
        result = aten.gelu_backward(gradient, x, approximate=approximate)
    return result


def _capped(x: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def _through_cap(gradient: Tensor, capped: Tensor, cap: float | None) -> Tensor:
    # Not `square`, which autocast would widen to fp32.
    return gradient * (1 - (capped / cap) * (capped / cap)) if cap else gradient


def _at_most(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else x.clamp(max=limit)


def _through_limit(gradient: Tensor, x: Tensor, limit: float | None) -> Tensor:
    return gradient if limit is None else torch.where(x <= limit, gradient, 0)


class GateSlopes:
    """Evaluates a gate, and keeps what its derivatives need."""

    def __init__(self, how: GatedActivation, gate: Tensor, up: Tensor) -> None:
        self.how, self.gate = how, gate
        self.limited = _at_most(gate, how.gate_limit)
        self.is_usual = how.alpha == 1.0 and not how.gate_cap
        if self.is_usual:
            self.activated = activate(how.name, self.limited)
        else:
            self.capped = _capped(self.limited, how.gate_cap)
            self.sigmoid = torch.sigmoid(how.alpha * self.limited)
            self.activated = self.capped * self.sigmoid
        self.left = _at_most(self.activated, how.activated_limit)
        self.right = self.capped_up = _capped(up, how.up_cap)
        if how.up_limit is not None:
            self.right = self.right.clamp(-how.up_limit, how.up_limit)
        if how.up_offset:
            self.right = self.right + how.up_offset
        self.result = self.left * self.right

    def gradients(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Of the gate and up values, given that of the result."""
        how = self.how
        of_gate = _through_limit(gradient * self.right, self.activated, how.activated_limit)
        if self.is_usual:
            of_gate = activation_gradient(how.name, of_gate, self.limited)
        else:
            by_sigmoid = of_gate * self.activated * (how.alpha * (1 - self.sigmoid))
            of_gate = _through_cap(of_gate * self.sigmoid, self.capped, how.gate_cap) + by_sigmoid
        of_up = gradient * self.left
        if how.up_limit is not None:
            of_up = _through_limit(of_up, self.capped_up.abs(), how.up_limit)
        return (
            _through_limit(of_gate, self.gate, how.gate_limit),
            _through_cap(of_up, self.capped_up, how.up_cap),
        )


class FunctionSlopes:
    """Like `GateSlopes`, for a user's function, which torch differentiates."""

    def __init__(self, function: Callable[..., Tensor], gate: Tensor, up: Tensor) -> None:
        def in_fp32(gate: Tensor, up: Tensor) -> Tensor:
            result: Tensor = gated_by(function, gate.float(), up.float())
            return result.to(gate.dtype)

        self.result, self.gradients = torch.func.vjp(in_fp32, gate, up)[:2]


def slopes_of(how: Any, gate: Tensor, up: Tensor) -> GateSlopes | FunctionSlopes:
    return FunctionSlopes(how, gate, up) if callable(how) else GateSlopes(how, gate, up)
