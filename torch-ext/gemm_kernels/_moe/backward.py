"""The backward pass of `moe`.

The forward pass keeps only its arguments, so this sorts the slots and runs the first product again.
Nothing is summed with atomics, and nothing is read on the host. Beside fp16 `x`, all values between
the products are fp32, since they may overflow where no gradient does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base import modes
from .._gemm.gradients import as_rows, input_gradient, plain_weight_gradient, product_gradients
from .._gemm.grouped import grouped_gemm
from .._quantize.activations import Activation, slopes_of, without_up
from .._quantize.operand import Operand, Parts
from .._quantize.packed import Packed
from .._quantize.quantized import in_compute_type, quantize_for


class Layer(NamedTuple):
    """The tensors of a call. Those that can have a gradient come first."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    expert_weights: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate_up_scale: Tensor | None
    down_scale: Tensor | None
    expert_ids: Tensor
    gate_up_zero_point: Tensor | None
    gate_up_order: Tensor | None
    down_zero_point: Tensor | None
    down_order: Tensor | None
    gate_up_global_scale: Tensor | None
    down_global_scale: Tensor | None

    @staticmethod
    def of(
        x: Tensor,
        first: Parts,
        second: Parts,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *biases: Tensor | None,
    ) -> Layer:
        tensors: tuple[Any, ...] = (
            *(x, first.data, second.data, expert_weights, *biases),
            *(first.scale, second.scale, expert_ids),
            *(first.zero_point, first.order, second.zero_point, second.order),
            *(first.global_scale, second.global_scale),
        )
        return Layer(*tensors)

    def frozen(self) -> tuple[Tensor | None, ...]:
        """The tensors that are refused a gradient."""
        fp8 = [data for data in (self.gate_up, self.down) if data.dtype in modes.FP8_TYPES]
        return (*fp8, *self[6:])

    def experts(self, packings: tuple[int, int]) -> tuple[Parts, Parts]:
        """`gate_up` and `down`, as the caller gave them."""
        first = (self.gate_up, self.gate_up_scale, self.gate_up_zero_point, self.gate_up_order)
        second = (self.down, self.down_scale, self.down_zero_point, self.down_order)
        return Parts(*first, self.gate_up_global_scale, packings[0]), Parts(
            *second, self.down_global_scale, packings[1]
        )


class Settings(NamedTuple):
    activation: Activation
    interleaved: bool
    compute_dtype: torch.dtype | None
    packings: tuple[int, int]
    gated: bool


class _Slots:
    """The slots in the order of their experts. Those with no expert come last, as expert E."""

    def __init__(self, expert_ids: Tensor, experts: int) -> None:
        self.shape = expert_ids.shape
        ids = expert_ids.flatten()
        keys = torch.where((ids >= 0) & (ids < experts), ids, experts)
        self.experts, self.order = keys.sort(stable=True)
        self.have_expert = self.experts < experts
        every_expert = torch.arange(experts, dtype=keys.dtype, device=keys.device)
        self.offsets = torch.searchsorted(self.experts, every_expert, right=True, out_int32=True)
        self.places = self.order.argsort()

    def of_tokens(self, values: Tensor) -> Tensor:
        return as_rows(values).index_select(0, self.order // max(self.shape[-1], 1))

    def of_experts(self, values: Tensor) -> Tensor:
        return F.pad(values, (0, 0, 0, 1)).index_select(0, self.experts)

    def unsorted(self, values: Tensor) -> Tensor:
        """`[..., top_k, ...]`"""
        return values.index_select(0, self.places).view(*self.shape, *values.shape[1:])

    def sum_by_expert(
        self, values: Tensor, factors: Tensor, dtype: torch.dtype, for_fp16: bool
    ) -> Tensor:
        if for_fp16:
            return plain_weight_gradient(values, factors, dtype, self.offsets, for_fp16)[..., 0]
        if values.is_cuda and values.dtype == torch.float32:  # which grouped products do not take
            values = values.bfloat16()
        return plain_weight_gradient(values, factors.to(values.dtype), dtype, self.offsets)[..., 0]


def _halves(both: Tensor, interleaved: bool, axis: int = -1) -> tuple[Tensor, ...]:
    inner = both.shape[axis] // 2
    if interleaved:
        return both.unflatten(axis, (inner, 2)).unbind(axis)
    return both.unflatten(axis, (2, inner)).unbind(axis - 1)


def _joined(gate: Tensor, up: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([gate, up], dim=2 if interleaved else 1).flatten(1)


def _halves_quantized_apart(layer: Layer, interleaved: bool) -> list[Operand]:
    scale = layer.gate_up_scale
    if scale is None or scale.dim() != 4 or scale.numel() == 1:
        return []
    gate, up = _halves(layer.gate_up, interleaved, axis=-2)
    return [(gate, scale[:, 0]), (up, scale[:, 1])]


def _as_input_of(x: Tensor, data: Any, scale: Tensor | None) -> Operand:
    """`x` as the forward pass multiplied it with this weight."""
    if isinstance(data, Packed) or data.dtype not in modes.QUANTIZED_TYPES:
        return x
    return quantize_for(x, data, scale)


def _gate_and_up(
    layer: Layer, settings: Settings, slots: _Slots, x: Tensor, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    given = layer.experts(settings.packings)[0]
    whole = in_compute_type("gate_up", given, settings.compute_dtype).pair()
    rows = _as_input_of(x, *whole)
    weights = _halves_quantized_apart(layer, settings.interleaved) or [whole]
    parts = [grouped_gemm(rows, weight, slots.offsets, out_dtype=dtype) for weight in weights]
    if not settings.gated:
        bias = layer.gate_up_bias
        inner = parts[0] if bias is None else (parts[0] + slots.of_experts(bias)).to(dtype)
        return inner, inner.new_ones(())
    gate, up = parts if len(parts) == 2 else _halves(parts[0], settings.interleaved)
    if layer.gate_up_bias is None:
        return gate, up
    gate_bias, up_bias = _halves(slots.of_experts(layer.gate_up_bias), settings.interleaved)
    return (gate + gate_bias).to(dtype), (up + up_bias).to(dtype)


def moe_gradients(
    gradient: Tensor, layer: Layer, settings: Settings, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of the first six tensors of `layer`, or None where one is not `wanted`.

    That of fp16 `x` is still fp32, since it may be one term of a sum.
    """
    wants_x, wants_gate_up, wants_down, wants_weights, wants_first_bias, wants_second_bias = wanted
    of_x = of_gate_up = of_weights = of_first_bias = of_second_bias = None
    in_fp8 = settings.compute_dtype is not None
    first, second = [parts.pair() for parts in layer.experts(settings.packings)]
    slots = _Slots(layer.expert_ids, layer.down.shape[0])
    for_fp16 = layer.x.dtype == torch.float16
    dtype = torch.float32 if for_fp16 else layer.x.dtype
    x, gradient = slots.of_tokens(layer.x), slots.of_tokens(gradient).to(dtype)
    weights = layer.expert_weights.flatten().index_select(0, slots.order)
    weights = torch.where(slots.have_expert, weights, 0)[:, None]
    activation = settings.activation if settings.gated else without_up(settings.activation)
    gate = slopes_of(activation, *_gate_and_up(layer, settings, slots, x, dtype))

    # Without the routing weights, this also gives their gradient, and spares the second product.
    of_inner, of_down = product_gradients(
        gradient,
        (gate.result * weights).to(dtype) if wants_down else None,
        second,
        in_fp8,
        wants_input=True,
        offsets=slots.offsets,
        for_fp16=for_fp16,
    )
    assert of_inner is not None
    if wants_weights:
        sums = (of_inner.float() * gate.result).sum(-1)
        if layer.down_bias is not None:
            sums = sums + (gradient.float() * slots.of_experts(layer.down_bias)).sum(-1)
        of_weights = slots.unsorted(torch.where(slots.have_expert, sums, 0))
        of_weights = of_weights.to(layer.expert_weights.dtype)
    if wants_second_bias and layer.down_bias is not None:
        of_second_bias = slots.sum_by_expert(gradient, weights, layer.down_bias.dtype, for_fp16)

    if wants_x or wants_gate_up or wants_first_bias:
        of_gate, of_up = gate.gradients((of_inner * weights).to(dtype))
        of_both = _joined(of_gate, of_up, settings.interleaved) if settings.gated else of_gate
        apart = _halves_quantized_apart(layer, settings.interleaved)
        if not apart:
            of_x, of_gate_up = product_gradients(
                of_both,
                x if wants_gate_up else None,
                first,
                in_fp8,
                wants_x,
                slots.offsets,
                for_fp16,
            )
        elif wants_x:
            of_x = input_gradient(of_gate, apart[0], in_fp8, slots.offsets, for_fp16)
            of_x = of_x + input_gradient(of_up, apart[1], in_fp8, slots.offsets, for_fp16)
        if of_x is not None:
            of_x = slots.unsorted(of_x).sum(-2, dtype=dtype)
        if wants_first_bias and layer.gate_up_bias is not None:
            ones = torch.ones_like(weights)
            of_first_bias = slots.sum_by_expert(of_both, ones, layer.gate_up_bias.dtype, for_fp16)
    return of_x, of_gate_up, of_down, of_weights, of_first_bias, of_second_bias
