"""The experts of a mixture-of-experts layer, as one call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._base import modes
from .._base.calls import any_requires_grad, differentiable, run
from .._ops import ops
from .._quantize.activations import Activation, GatedActivation, gating_of
from .._quantize.custom import moe_custom
from .._quantize.packed import parts_of
from .._quantize.quantized import Operand, split, split_weight
from .backward import Layer, Settings, moe_gradients

_moe = ops.moe.default
_INTERLEAVED = modes.VARIANT


def run_moe(
    mode: int,
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: Activation = "silu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    compute_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`moe` with further bits of the mode, and unseen by autograd."""
    bits, *gating = gating_of(activation)
    mode += bits + (_INTERLEAVED if interleaved else 0)
    mode += modes.BATCH_INVARIANT if batch_invariant else 0
    first = parts_of("gate_up", *split_weight("gate_up", gate_up, compute_dtype))
    second = parts_of("down", *split_weight("down", down, compute_dtype))
    mode += (first[4] << modes.FIRST_PACKING) + (second[4] << modes.SECOND_PACKING)
    rest = (gate_up_bias, down_bias, *first[2:4], *second[2:4], *gating)
    op = moe_custom if callable(activation) else _moe
    result: Tensor = run(op, x, *first[:2], *second[:2], expert_ids, expert_weights, mode, *rest)
    return result


class _Moe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Any) -> Tensor:
        activation, interleaved, compute_dtype, batch_invariant, packings = options
        layer = Layer(*tensors)
        result = run_moe(
            0,
            layer.x,
            *layer.operands(packings),
            layer.expert_ids,
            layer.expert_weights,
            activation,
            interleaved,
            layer.gate_up_bias,
            layer.down_bias,
            compute_dtype,
            batch_invariant,
        )
        if isinstance(activation, str):
            activation = GatedActivation(activation)
        ctx.settings = Settings(activation, interleaved, compute_dtype, packings)
        ctx.save_for_backward(*tensors)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:7]
        gradients = moe_gradients(gradient, Layer(*ctx.saved_tensors), ctx.settings, wanted)
        return (None, *gradients, *[None] * (len(Layer._fields) - len(gradients)))


def moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Activation = "silu",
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
    biases = (gate_up_bias, down_bias)
    if is_grad_enabled():
        first = parts_of("gate_up", *split("gate_up", gate_up))
        second = parts_of("down", *split("down", down))
        scales = (first[1], second[1])
        layer = (x, first[0], second[0], expert_weights, *biases, *scales, expert_ids)
        if any_requires_grad(*layer):
            packings = (first[4], second[4])
            options = (activation, interleaved, compute_dtype, batch_invariant, packings)
            return differentiable(_Moe, options, (*layer, *first[2:4], *second[2:4]), scales)
    tensors = (x, gate_up, down, expert_ids, expert_weights)
    return run_moe(0, *tensors, activation, interleaved, *biases, compute_dtype, batch_invariant)
