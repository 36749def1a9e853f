"""The experts of a mixture-of-experts layer, as one call."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import _modes
from ._calls import call
from ._ops import ops
from ._quantized import Operand, split_weight

_moe = ops.moe.default
_INTERLEAVED = _modes.VARIANT


class GatedActivation(NamedTuple):
    """How an expert combines its gate and up values. A limit or cap of None is not applied.

    With `g = min(gate, gate_limit)` and `cap(x, c) = c * tanh(x / c)`, the result is
    `min(f(g), activated_limit) * (clamp(cap(up, up_cap), -up_limit, up_limit) + up_offset)`.
    For "silu", `f(g) = cap(g, gate_cap) * sigmoid(alpha * g)`. "gelu", "gelu_tanh" and "relu" take
    no `alpha` or `gate_cap`.
    """

    name: str = "silu"
    alpha: float = 1.0
    gate_limit: float | None = None
    activated_limit: float | None = None
    up_limit: float | None = None
    up_offset: float = 0.0
    gate_cap: float | None = None
    up_cap: float | None = None


def _numbers(activation: GatedActivation) -> list[float]:
    def number(field: str, absent: float | None = None) -> float:
        value = getattr(activation, field)
        return _modes.as_float("activation." + field, absent if value is None else value)

    return [
        number("alpha"),
        number("gate_limit", math.inf),
        number("activated_limit", math.inf),
        number("up_limit", math.inf),
        number("up_offset"),
        number("gate_cap", 0.0),
        number("up_cap", 0.0),
    ]


def run_moe(
    mode: int,
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str | GatedActivation = "silu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    compute_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`moe`, with further bits of the mode."""
    numbers = None
    if isinstance(activation, GatedActivation):
        numbers = _numbers(activation)
        activation = activation.name
    mode += _modes.choose("activation", activation, _modes.GATES)
    mode += (_INTERLEAVED if interleaved else 0) + (
        _modes.BATCH_INVARIANT if batch_invariant else 0
    )
    first = split_weight("gate_up", gate_up, compute_dtype)
    second = split_weight("down", down, compute_dtype)
    result: Tensor = call(
        _moe, x, *first, *second, expert_ids, expert_weights, mode, gate_up_bias, down_bias, numbers
    )
    return result


def moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str | GatedActivation = "silu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    compute_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Runs each token of `x` `[..., H]` through its experts, and sums their weighted outputs.

    `gate_up` is `[E, 2I, H]`, with the gate rows first or, if `interleaved`, at the even places.
    `down` is `[E, H, I]`. `expert_ids` and `expert_weights` are `[..., top_k]`, and an id outside
    `[0, E)` adds nothing. The result has `x`'s shape and type.
    """
    tensors = (x, gate_up, down, expert_ids, expert_weights)
    biases = (gate_up_bias, down_bias)
    return run_moe(0, *tensors, activation, interleaved, *biases, compute_dtype, batch_invariant)
