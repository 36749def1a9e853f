"""The experts of a mixture-of-experts layer, as one call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._base import modes
from .._base.calls import any_requires_grad, call, differentiable
from .._base.op import Op
from .._quantize.activations import Activation, GatedActivation, gating_of, without_up
from .._quantize.custom import formula_op
from .._quantize.operand import Operand, Parts, parts_of
from .._quantize.quantized import in_compute_type
from .backward import Layer, Settings, moe_gradients
from .custom import moe_by_formula

_INTERLEAVED, _UNGATED = modes.switch(0), modes.switch(1)


def _result(x: Tensor, *arguments: Any) -> Tensor:
    """The mode follows the experts and the routing."""
    mode = arguments[2 * len(Parts._fields) + 2]
    return x.new_empty(size=x.shape, dtype=modes.DTYPES[mode & modes.TYPE_MASK])


_GENERAL = Op("general_moe", _result)
_CUSTOM = formula_op("moe_custom", _GENERAL, moe_by_formula)
_USUAL = Op("moe", lambda x, *_: x.new_empty(size=x.shape))  # few arguments cost less host time


def run_moe(
    mode: int,
    x: Tensor,
    gate_up: Parts,
    down: Parts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: Activation = "silu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    compute_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    gated: bool = True,
) -> Tensor:
    """`moe` with further bits of the mode, and unseen by autograd."""
    if not gated:
        mode, activation = mode + _UNGATED, without_up(activation)
    bits, *gating = gating_of(activation)
    mode += bits + (_INTERLEAVED if interleaved else 0)
    mode += modes.BATCH_INVARIANT if batch_invariant else 0
    if compute_dtype is not None:
        gate_up = in_compute_type("gate_up", gate_up, compute_dtype)
        down = in_compute_type("down", down, compute_dtype)
    result: Tensor
    has_terms = gate_up_bias is not None or down_bias is not None or gating[0] is not None
    if has_terms or gate_up.packing or down.packing or mode & modes.TYPE_MASK:
        rest = (expert_ids, expert_weights, mode, gate_up_bias, down_bias, *gating)
        result = call(
            _CUSTOM if callable(activation) else _GENERAL, (x, *gate_up, *down, *rest), unseen=True
        )
    else:
        experts = gate_up.data, gate_up.scale, down.data, down.scale
        result = call(_USUAL, (x, *experts, expert_ids, expert_weights, mode), unseen=True)
    return result


class _Moe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Any) -> Tensor:
        activation, interleaved, compute_dtype, batch_invariant, gated, packings = options
        layer = Layer(*tensors)
        result = run_moe(
            0,
            layer.x,
            *layer.experts(packings),
            layer.expert_ids,
            layer.expert_weights,
            activation,
            interleaved,
            layer.gate_up_bias,
            layer.down_bias,
            compute_dtype,
            batch_invariant,
            gated,
        )
        if isinstance(activation, str):
            activation = GatedActivation(activation)
        ctx.settings = Settings(activation, interleaved, compute_dtype, packings, gated)
        ctx.save_for_backward(*tensors)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:7]
        layer = Layer(*ctx.saved_tensors)
        of_x, *others = moe_gradients(gradient, layer, ctx.settings, wanted)
        gradients = (None if of_x is None else of_x.to(layer.x.dtype), *others)
        return (None, *gradients, *[None] * (len(Layer._fields) - len(gradients)))


def moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Activation = "silu",
    gated: bool = True,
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

    With `gated=False`, `gate_up` is `[E, I, H]`, and an expert is `down @ activation(gate_up @ x)`.
    """
    first, second = parts_of("gate_up", gate_up), parts_of("down", down)
    if is_grad_enabled():
        biases, scales = (gate_up_bias, down_bias), (first.scale, second.scale)
        layer = (x, first.data, second.data, expert_weights, *biases, *scales, expert_ids)
        global_scales = (first.global_scale, second.global_scale)
        if any_requires_grad(layer + global_scales):
            packings = (first.packing, second.packing)
            options = (activation, interleaved, compute_dtype, batch_invariant, gated, packings)
            terms = (first.zero_point, first.order, second.zero_point, second.order)
            return differentiable(
                _Moe, options, layer + terms + global_scales, scales + global_scales
            )
    return run_moe(
        0,
        x,
        first,
        second,
        expert_ids,
        expert_weights,
        activation,
        interleaved,
        gate_up_bias,
        down_bias,
        compute_dtype,
        batch_invariant,
        gated,
    )
